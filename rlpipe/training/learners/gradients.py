"""One update over several processes.

Rank 0 leads: it alone collects, runs hooks, steps the optimizers and writes. For each update it
sends the weights and the batch, and gets back the others' gradients. They keep no state, so a stage
resumes as it does with one learner.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlpipe.seeds import derive_seed
from rlpipe.training.gradients import Values
from rlpipe.training.loss import Objective
from rlpipe.training.state import pack, unpack

_STILL_THERE, _FINISHED = 0, -1
"""Sent in place of a message's length."""
_SECONDS_BETWEEN_SIGNS = 5


class _Rank:
    def __init__(self, loss: Objective, local: Callable[[Any, bool], Values]) -> None:
        self._loss, self._local = loss, local
        saved = [each for each in loss.state_dict(keep_vars=True).values() if torch.is_tensor(each)]
        scalars = [buffer for buffer in loss.buffers() if buffer.ndim == 0]
        self._state = [each.detach() for each in dict.fromkeys([*saved, *scalars])]
        self._flat = _joined(self._state)

    def _share(self, batch: Any, with_actor: bool) -> Values:
        """Leaves the whole batch's gradients and values with rank 0."""
        rank, size = dist.get_rank(), dist.get_world_size()
        own = batch._make(field.tensor_split(size)[rank] for field in batch)
        names, values = self._local(own, with_actor)
        groups = [group for name, group in self._loss.groups.items() if f"loss_{name}" in names]
        gradients = [p.grad for group in groups for p in group.parameters if p.grad is not None]
        total = _joined([*gradients, values])
        total *= self._loss.weight_of(own) / self._loss.weight_of(batch)
        dist.reduce(total, 0)
        _spread(total, [*gradients, values])
        return names, values


class Leader(_Rank):
    def __init__(self, loss: Objective, local: Callable[[Any, bool], Values]) -> None:
        super().__init__(loss, local)
        self._sending = threading.Lock()

    def __call__(self, batch: Any, with_actor: bool, update: int) -> Values:
        message = torch.frombuffer(bytearray(pack([batch, with_actor, update])), dtype=torch.uint8)
        with self._sending:
            dist.broadcast(torch.tensor(len(message)), 0)
            dist.broadcast(message, 0)
            dist.broadcast(_joined(self._state, self._flat), 0)
            return self._share(batch, with_actor)

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Gives signs of life, since the others take a long silence for this rank's death."""
        ended = threading.Event()

        def give_signs() -> None:
            while not ended.wait(_SECONDS_BETWEEN_SIGNS) and self._signal(_STILL_THERE):
                pass

        thread = threading.Thread(target=give_signs, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
        self._signal(_FINISHED)

    def _signal(self, code: int) -> bool:
        try:
            with self._sending:
                dist.broadcast(torch.tensor(code), 0)
        except RuntimeError:  # The next update meets the same fault, and reports it.
            return False
        return True


class Replica(_Rank):
    def follow(self, seed: int) -> None:
        length = torch.tensor(_STILL_THERE)
        while length != _FINISHED:
            dist.broadcast(length, 0)
            if length > 0:
                self._update(int(length), seed)

    def _update(self, length: int, seed: int) -> None:
        message = torch.empty(length, dtype=torch.uint8)
        dist.broadcast(message, 0)
        dist.broadcast(self._flat, 0)
        _spread(self._flat, self._state)
        fields, with_actor, update = unpack(message.numpy().tobytes())
        torch.manual_seed(derive_seed(seed, dist.get_rank(), update))
        batch = self._loss.batch_type._make(field.to(self._flat.device) for field in fields)
        self._share(batch, with_actor)
        self._loss.zero_grad()


def _joined(tensors: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
    return torch.cat([each.reshape(-1).float() for each in tensors], out=out)


def _spread(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    pieces = flat.split_with_sizes([each.numel() for each in tensors])
    for tensor, piece in zip(tensors, pieces, strict=True):
        tensor.copy_(piece.view(tensor.shape))
