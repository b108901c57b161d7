"""A team is control with a joint action, so only its logs, networks and export are its own."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from rlpipe.data.recording import Chooser
from rlpipe.data.writers import Writers
from rlpipe.ingest.findings import LogSummary
from rlpipe.ingest.sources import Logs
from rlpipe.kinds.control import Control
from rlpipe.policy.header import Header
from rlpipe.progress import Progress
from rlpipe.team.reading import read
from rlpipe.team.roster import TeamHeader
from rlpipe.team.writing import WRITERS, chooser

if TYPE_CHECKING:
    from rlpipe.policy.agent import Agent


class Team(Control):
    header: ClassVar[type[Header]] = TeamHeader
    writers: ClassVar[Writers] = WRITERS

    @classmethod
    def agent(cls) -> "type[Agent]":
        from rlpipe.team.networks import TeamAgent

        return TeamAgent

    def read(self, logs: Logs, out: Path | None, progress: Progress) -> LogSummary:
        data, env = self.settings.data, self.settings.env
        if data is None or env is None:
            return super().read(logs, out, progress)
        return read(logs, data, env, out, progress)

    def _chooser(self) -> Chooser:
        return chooser

    @classmethod
    def load_policy(cls, checkpoint: Path, device: str, factory: Any) -> Any:
        from rlpipe.team.networks import load_team

        return load_team(checkpoint, device, factory)

    def onnx(self, checkpoint: Path) -> bytes:
        from rlpipe.team.export import to_onnx

        return to_onnx(checkpoint, self.settings.network_factory())
