"""Several instances of an environment, stepped together and restarted when they fail."""

import contextlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlpipe.config.env import EnvSettings
from rlpipe.envs.worker import LocalWorker, ProcessWorker, Step
from rlpipe.errors import EnvError, InputError
from rlpipe.spaces.specs import ObservationSpec

logger = logging.getLogger(__name__)


ONE_AT_A_TIME = (
    "Set `env.subprocesses: true` to give each its own process. Or use one at a time, with "
    "`env.eval_copies: 1`, `finetune.envs: 1` and `finetune.eval_interval: 0`."
)


class SharedStateError(InputError):
    """Two instances of an environment are not independent, so their returns would be wrong."""


class EnvPool:
    """Workers are numbered, and each is made when it is first reset."""

    def __init__(
        self, settings: EnvSettings, observation: ObservationSpec, info_keys: Sequence[str] = ()
    ) -> None:
        self.settings = settings
        self.info_keys: Sequence[str] | None = info_keys
        """What the workers to come pass on of `info`. None: every number."""
        self._observation = observation
        self._workers: dict[int, LocalWorker | ProcessWorker] = {}
        self._restarts = 0

    def reset(self, seeds: Mapping[int, int]) -> dict[int, Step]:
        steps: dict[int, Step] = {}
        while waiting := {number: seed for number, seed in seeds.items() if number not in steps}:
            self.ask("reset", waiting)
            steps |= self.answers(waiting)
        return steps

    def step(self, actions: Mapping[int, Any]) -> dict[int, Step]:
        """A worker that failed and may be restarted is left out of the result. Reset it."""
        self.ask("step", actions)
        return self.answers(actions)

    def ask(self, method: str, arguments: Mapping[int, Any]) -> None:
        """Workers in subprocesses begin at once, and work until their `answers` are fetched."""
        for number, argument in arguments.items():
            if number not in self._workers:
                self._workers[number] = self._new_worker()
            self._workers[number].ask(method, argument)

    def _new_worker(self) -> LocalWorker | ProcessWorker:
        arguments = self.settings, self._observation, self.info_keys
        if self.settings.subprocesses is True or self.settings.step_timeout:
            return ProcessWorker(*arguments)
        try:
            worker = LocalWorker(*arguments)
        except InputError as error:
            if not self._workers:
                raise
            raise InputError(
                f"{error}. That was copy {len(self._workers) + 1}, made while the others were "
                f"open. {ONE_AT_A_TIME}"
            ) from error
        others = (each for each in self._workers.values() if isinstance(each, LocalWorker))
        if any(other.env.unwrapped is worker.env.unwrapped for other in others):
            raise SharedStateError(
                f"env: {self.settings.label} gave the same object twice, so episodes that run side "
                f"by side would mix. Have it make a new environment on each call. {ONE_AT_A_TIME}"
            )
        return worker

    def answers(self, numbers: Iterable[int]) -> dict[int, Step]:
        steps = {}
        for number in numbers:
            try:
                steps[number] = self._workers[number].answer()
            except EnvError as error:
                self._discard(number, error)
        return steps

    def _discard(self, number: int, error: EnvError) -> None:
        with contextlib.suppress(Exception):  # it is broken already, and `error` says how
            self._workers.pop(number).close()
        if self._restarts == self.settings.restarts:
            raise EnvError(
                f"{error}. `env.restarts` allows {self.settings.restarts} restarts."
            ) from error
        self._restarts += 1
        logger.warning("%s. Restart %d of %d.", error, self._restarts, self.settings.restarts)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            while self._workers:
                closing.callback(self._workers.popitem()[1].close)
