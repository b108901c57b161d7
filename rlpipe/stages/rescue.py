"""Making a log of the frames of a fine-tuning that will not resume.

After an upgrade or a changed setting the stage has another identity, and nothing reads the old
one's checkpoints. The record of the run that wrote them says how their rows are laid out.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from rlpipe.kinds.base import kind_named
from rlpipe.store.artifact import Recipe
from rlpipe.store.checkpoints import Checkpoints
from rlpipe.store.documents import DamagedError
from rlpipe.store.runs import RunRecord, read_run
from rlpipe.store.store import WORK, Store, Workspace, holds_frames

logger = logging.getLogger(__name__)


def rescue_frames(store: Store, runs: Iterable[str], resuming: str | None = None) -> None:
    """Of the stages that these runs, given by their records' keys, left unfinished."""
    chunks = filter(holds_frames, store.keys(f"{WORK}/finetune"))
    # A stage's newest chunk of frames stands for them all, since it names the one before it.
    logs = {"/".join(key.split("/")[1:3]): Recipe("frames", {}, {"newest": key}) for key in chunks}
    waiting = {stage for stage in logs if stage != resuming and not store.find(logs[stage])}
    for key in runs if waiting else ():
        with suppress(DamagedError):
            if (record := read_run(store, key)) and _collected_in_its_env(record):
                for stage in waiting.intersection(record.uses):
                    with store.try_lock(stage) as idle:
                        if idle and _write_log(store, record, stage, logs[stage]):
                            waiting.remove(stage)


def _collected_in_its_env(record: RunRecord) -> bool:
    """What a learned simulator gave must not pass for a log."""
    rehearsing = record.settings.get("rehearse") and "rehearse" not in record.stages
    return bool(record.settings["env"]) and not rehearsing


def _write_log(store: Store, record: RunRecord, stage: str, recipe: Recipe) -> bool:
    ingested = record.stages.get("ingest")
    dataset = store.get(ingested.artifact) if ingested and ingested.artifact else None
    if dataset is None or (saved := Checkpoints(store, f"{WORK}/{stage}").latest()) is None:
        return False
    kind, copies = kind_named(record.settings["kind"]), record.settings["finetune"].get("envs", 1)

    def make(workspace: Workspace) -> dict[str, Any]:
        kind.rescue_frames(saved, copies, dataset.path, workspace.out)
        return {"pipeline": record.pipeline, "run": record.id, "frames": saved.step}

    log = store.build(recipe, make)[0].path / kind.frames_log
    logger.warning(
        "The fine-tuning of run %s is unfinished, and does not resume with this version of rlpipe, "
        "log and settings. Its %s frames are now a log, which you can add to `data.path`: %s",
        *(record.id, f"{saved.step:,}", log),
    )
    return True
