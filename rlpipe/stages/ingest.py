"""Ingest: logs in, one checked dataset out."""

import logging
import tempfile
import time
from pathlib import Path
from typing import Any

from rlpipe.data.findings import Findings, LogSummary
from rlpipe.data.sources import Source, find_sources, within_days
from rlpipe.envs.identity import env_identity
from rlpipe.stages.base import ArtifactResult, Run
from rlpipe.store.artifact import Recipe, checksum, digest_of
from rlpipe.store.store import Workspace

logger = logging.getLogger(__name__)


class IngestResult(ArtifactResult, LogSummary):
    """`artifact.path` opens as a `Dataset`."""


def recipe(run: Run) -> Recipe:
    return _recipe(run, _sources(run))


def _sources(run: Run) -> list[Source]:
    data = run.settings.data
    return within_days(find_sources(data, Path(run.store.location)), data.window.days)


def _recipe(run: Run, sources: list[Source]) -> Recipe:
    env = run.settings.env
    contents = [[checksum(file) for file in source.stamps] for source in sources]
    return Recipe(
        "ingest",
        {"data": run.settings.data.for_identity(), "env": env_identity(env) if env else None},
        {"logs": digest_of(contents)},
    )


def ingest(run: Run) -> IngestResult:
    started = time.monotonic()
    settings = run.settings
    sources = _sources(run)

    def make(workspace: Workspace) -> dict[str, Any]:
        from rlpipe.data.convert import convert
        from rlpipe.data.decode import read_logs

        findings = Findings()
        with tempfile.TemporaryDirectory(dir=workspace.out) as scratch:
            logs = read_logs(sources, settings.data, Path(scratch), findings)
            summary = convert(
                logs, settings.data, settings.env, findings, workspace.out, run.progress
            )
        for finding in summary.findings:
            if finding.level == "warning":
                logger.warning("%s", finding.message)
        return summary.model_dump(mode="json")

    artifact, reused = run.store.build(_recipe(run, sources), make)
    return IngestResult(
        path=str(artifact.path),
        reused=reused,
        seconds=time.monotonic() - started,
        artifact=artifact,
        **artifact.manifest.summary,
    )
