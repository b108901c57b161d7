"""Ingest: logs in, one checked dataset out."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from rlpipe.config.control import ControlPipeline
from rlpipe.config.data import DataSettings
from rlpipe.data.dataset import Dataset
from rlpipe.data.rolling import carry_over
from rlpipe.errors import IncompleteLogError, InputError, NoLogsError
from rlpipe.ingest.cache import content_of, forget_unused
from rlpipe.ingest.findings import LogSummary
from rlpipe.ingest.names import names_of_file, tag_among
from rlpipe.ingest.sources import Logs, Source, still_being_written, within_days
from rlpipe.plant.roles import find_roles
from rlpipe.policy.header import Header, checkpoint_file, read_header
from rlpipe.stages.base import ArtifactResult, Run
from rlpipe.store.artifact import Manifest, Recipe
from rlpipe.store.documents import digest_of
from rlpipe.store.remote import mirror
from rlpipe.store.secrets import redact
from rlpipe.store.store import Workspace
from rlpipe.text import some

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 3600
"""A file that has been incomplete for longer is damaged, and no longer being written."""


class IngestResult(ArtifactResult, LogSummary):
    """`artifact.path` holds the dataset, in the form of the pipeline's kind of task."""

    left_out: list[str] = []
    """Files that are still being written."""


class _Inputs:
    def __init__(self, run: Run, sources: list[Source], experience: Sequence[Path]) -> None:
        self.run = run
        self.logs = within_days(sources, run.settings.log.window.days) if sources else []
        self.experience = [
            Source(folder, f"online experience {number}", named=True)
            for number, folder in enumerate(experience, 1)
        ]
        self.contents = {each.path: self._content(each) for each in self.logs + self.experience}

    def _content(self, source: Source) -> str:
        """A file's name counts only where it says which tag the file holds."""
        data, content = self.run.settings.data, content_of(source)
        tag = isinstance(data, DataSettings) and tag_among(names_of_file(source.path), data)
        return digest_of([content, tag]) if tag else content

    def recipe(self) -> Recipe:
        data = self.run.settings.data
        roles = {"logs": self.logs, "experience": self.experience}
        return Recipe(
            "ingest",
            {"data": data and data.for_identity(), "env": self.run.kind.env_identity()}
            | self.run.kind.reading_identity()
            | ({"period": "auto"} if self._chooses_period else {})
            | ({"clock": "auto"} if self._chooses_clock else {}),
            {
                role: digest_of([self.contents[source.path] for source in sources])
                for role, sources in roles.items()
                if sources
            },
            revision=3 if data else 0,
        )

    def make(self, workspace: Workspace) -> dict[str, Any]:
        # One named file can only change as a whole, so a decoded copy would never be used again.
        may_grow = len(self.logs) > 1 or not all(each.named for each in self.logs)
        remembered = {each.path: self.contents[each.path] for each in self.logs if may_grow}
        logs = Logs(self.logs, self.experience, remembered, self._period, self._clock())
        summary = self.run.kind.read(logs, workspace.out, self.run.progress)
        self._keep_earlier_episodes(workspace.out, summary)
        forget_unused()
        return summary.model_dump(mode="json")

    @property
    def _chooses_period(self) -> bool:
        """Not where the file gives one, or names a controller that was made for the log's own."""
        settings = self.run.settings
        if not (
            isinstance(settings, ControlPipeline) and settings.learns_simulator and settings.data
        ):
            return False
        start = settings.finetune and settings.finetune.start
        given = settings.env or settings.data.grid or settings.service.period
        return not given and settings.gate.baseline in ("log", None) and start in (None, "champion")

    def _period(self, dataset: Dataset) -> float | None:
        """An earlier dataset's stays, since the champion acts at that."""
        from rlpipe.plant.period import slower_period

        data, own = self.run.settings.data, dataset.spaces.action.period
        if not (self._chooses_period and own and isinstance(data, DataSettings)):
            return None
        if earlier := self._newest_with("data"):
            period: float = earlier.summary.get("period") or own
            return period if period > 2 * own else None
        return slower_period(dataset, find_roles(data, dataset))

    @property
    def _chooses_clock(self) -> bool:
        return isinstance(settings := self.run.settings, ControlPipeline) and settings.chooses_clock

    def _clock(self) -> bool | Literal["auto"]:
        """As for a policy that the next is compared with or starts from: they must see the same."""
        if not self._chooses_clock:
            return "auto"
        settings, champion = self.run.settings, self.run.registry.champion()
        policies = [champion.policy] if champion else []
        for name in (settings.finetune and settings.finetune.start, settings.gate.baseline):
            with suppress(InputError):  # Most names are no checkpoint's.
                policies.append(checkpoint_file(mirror(settings.resolve(name or "log"))))
        for policy in policies:
            with suppress(InputError):  # The stage that uses it says what is wrong.
                return read_header(policy, Header).spaces.observation.derived.clock is not None
        return "auto"

    def _keep_earlier_episodes(self, out: Path, summary: LogSummary) -> None:
        """Episodes that are cut from a running record would all shift when its start is deleted."""
        data = self.run.settings.data
        running = any("time" in s.roles and "episode" not in s.roles for s in summary.sources)
        if not isinstance(data, DataSettings) or not (running or data.episode_length):
            return
        newest = self._newest_with(*self.recipe().settings.keys() - {"clock"})
        if newest and (earlier := self.run.store.get(newest.reference)):
            carry_over(out, Dataset(earlier.path), data.episode_length)

    def _newest_with(self, *same: str) -> Manifest | None:
        """Of the store's datasets that were made with these of its settings."""
        wanted, manifests = redact(self.recipe().settings), self.run.store.manifests("ingest")
        alike = [m for m in manifests if all(m.settings.get(k) == wanted[k] for k in same)]
        return max(alike, key=lambda each: each.created, default=None)


def _sources(run: Run) -> list[Source]:
    return run.kind.sources(Path(run.store.location)) if run.settings.data else []


def recipe(run: Run) -> Recipe:
    return _Inputs(run, _sources(run), ()).recipe()


def ingest(
    run: Run, *, settled_only: bool = False, experience: Sequence[Path] = ()
) -> IngestResult:
    """`experience` names dataset folders that join the log whatever the window is.

    With `settled_only`, new files that still change or turn out to be incomplete are done without.
    """
    began, sources, data = time.monotonic(), _sources(run), run.settings.data
    left = still_being_written(sources, data.settle_seconds) if settled_only and data else []
    while (ready := [source for source in sources if source not in left]) or not data:
        inputs = _Inputs(run, ready, experience if data else ())
        try:
            artifact, reused = run.store.build(inputs.recipe(), inputs.make)
            break
        except IncompleteLogError as error:
            source = next((source for source in ready if source.path == error.path), None)
            if not (settled_only and source) or time.time() - source.modified > PATIENCE_SECONDS:
                raise
            logger.warning("%s", error)
            left.append(source)
    else:
        raise NoLogsError(f"Every log is still being written: {some([s.label for s in sources])}.")
    if labels := [source.label for source in left]:
        logger.info("Left for later, as they are still being written: %s.", some(labels))
    seconds = time.monotonic() - began
    return IngestResult.of(artifact, reused=reused, seconds=seconds, left_out=labels)
