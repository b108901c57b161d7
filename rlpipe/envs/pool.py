"""Several instances of an environment, stepped together and restarted when they fail."""

import contextlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlpipe.config.env import EnvSettings
from rlpipe.envs.process import ProcessWorker
from rlpipe.envs.worker import EnvWorker, LocalWorker, Step
from rlpipe.errors import EnvError
from rlpipe.spaces import ObservationSpec

logger = logging.getLogger(__name__)


class EnvPool:
    """Workers are numbered, and each is made when it is first reset."""

    def __init__(
        self, settings: EnvSettings, observation: ObservationSpec, info_keys: Sequence[str] = ()
    ) -> None:
        self.settings = settings
        self._arguments = (settings, observation, info_keys)
        self._workers: dict[int, EnvWorker] = {}
        self._restarts = 0

    def reset(self, seeds: Mapping[int, int]) -> dict[int, Step]:
        steps = self._call("reset", seeds)
        while failed := {number: seeds[number] for number in seeds.keys() - steps.keys()}:
            steps |= self._call("reset", failed)
        return steps

    def step(self, actions: Mapping[int, Any]) -> dict[int, Step]:
        """A worker that failed and may be restarted is left out of the result. Reset it."""
        return self._call("step", actions)

    def _call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Step]:
        self.ask(method, arguments)
        return self.answers(arguments)

    def ask(self, method: str, arguments: Mapping[int, Any]) -> None:
        """Workers in subprocesses begin at once, and work until their `answers` are fetched."""
        for number, argument in arguments.items():
            if number not in self._workers:
                apart = self.settings.subprocesses is True or self.settings.step_timeout
                self._workers[number] = (ProcessWorker if apart else LocalWorker)(*self._arguments)
            self._workers[number].ask(method, argument)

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
