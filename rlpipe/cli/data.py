"""The commands on logs: `inspect`, `record` and `convert`."""

import json as json_text
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators
from rich.console import RenderableType

from rlpipe.cli import terminal
from rlpipe.cli.options import Json, Overrides
from rlpipe.cli.reply import Reply, table
from rlpipe.config.data import DataSettings
from rlpipe.config.load import load_pipeline
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.data.dataset import Dataset
from rlpipe.data.writers import check_destination, write_log
from rlpipe.errors import InputError
from rlpipe.ingest.findings import LogSummary, logger
from rlpipe.kinds.base import Kind, kind_of
from rlpipe.kinds.control import Control
from rlpipe.pipeline import run_of
from rlpipe.plant.roles import find_roles
from rlpipe.store.secrets import redact
from rlpipe.text import count, some
from rlpipe.validation.own_controller import OwnPolicy, names_code

Log = Annotated[str, Parameter(help="A file, folder, glob, URL or Minari id, or a pipeline file.")]
Env = Annotated[str | None, Parameter(help="A Gymnasium id to check the log against.")]
Out = Annotated[
    Path,
    Parameter(
        help="A new .hdf5, .npz, .parquet, .csv or .jsonl file, or with no suffix a Minari dataset."
    ),
]


def inspect(log: Log, *, env: Env = None, overrides: Overrides = (), json: Json = False) -> Reply:
    started = time.monotonic()
    settings = _settings(log, env, overrides)
    kind = kind_of(settings)
    summary, roles = _with_roles(kind) or (kind.inspect(None, terminal.progress), {})
    errors = [finding.message for finding in summary.findings if finding.level == "error"]
    data = {"path": redact(log), "reused": False, "seconds": time.monotonic() - started}
    data |= summary.model_dump() | {"roles": roles}
    if errors:
        data["error"] = "\n".join(errors)
        terminal.say(f"Error: {errors[0]}", style="red")
    return Reply(data, *_describe(summary, roles), status=2 if errors else 0)


def _with_roles(kind: "Kind[Any]") -> "tuple[LogSummary, dict[str, str]] | None":
    """A plant's roles are found in its dataset, which a log with errors does not give."""
    if not kind.settings.learns_simulator:
        return None
    with tempfile.TemporaryDirectory(prefix="rlpipe-") as folder:
        logger.disabled = True  # The reply lists every finding.
        try:
            summary = kind.inspect(Path(folder), terminal.progress)
        except InputError:
            return None
        finally:
            logger.disabled = False
        dataset = Dataset(Path(folder))
        return summary, find_roles(kind.settings.data, dataset).by_name(dataset.spaces.observation)


def convert(
    log: Log, *, out: Out, env: Env = None, overrides: Overrides = (), json: Json = False
) -> Reply:
    settings = _settings(log, env, overrides)
    if images := getattr(settings, "images", None):  # They are written as the log has them.
        settings = settings.changed(images=images.changed(size=None))
    if isinstance(data := settings.data, DataSettings):  # They are no part of a log.
        settings = settings.changed(data=data.changed(known_ahead={}, clock=False))
    kind = _writing(settings, out := out.expanduser().absolute())
    with tempfile.TemporaryDirectory(prefix="rlpipe-") as folder:
        kind.inspect(Path(folder), terminal.progress)
        return _write(Path(folder), out, kind)


def record(
    env: Annotated[str, Parameter(help="A Gymnasium id, or a pipeline file for its `env`.")],
    *,
    out: Out,
    policy: Annotated[
        str | None,
        Parameter(help="A checkpoint, champion, module:function or an ONNX file. Default: random."),
    ] = None,
    episodes: Annotated[int, Parameter(help="How many.", validator=validators.Number(gt=0))] = 100,
    noise: Annotated[
        float,
        Parameter(
            help="The spread of noise on the policy's actions, as a share of half their range.",
            validator=validators.Number(gte=0, lte=10),
        ),
    ] = 0.0,
    seed: Annotated[int, Parameter(help="For the resets and the actions.")] = 0,
    overrides: Overrides = (),
    json: Json = False,
) -> Reply:
    settings = _settings(env, None if _is_pipeline(env) else env, overrides)
    if settings.env is None:
        raise InputError(f"{redact(env)} has no `env`, so there is nothing to record in.")
    kind = _writing(settings, out := out.expanduser().absolute())
    checkpoint = _checkpoint(policy, settings, _is_pipeline(env)) if policy else None
    with tempfile.TemporaryDirectory(prefix="rlpipe-") as folder:
        how = {"episodes": episodes, "noise": noise, "seed": seed}
        kind.record(checkpoint, Path(folder), progress=terminal.progress, **how)
        return _write(Path(folder), out, kind)


def _writing(settings: "PipelineSettings", out: Path) -> "Control":
    """The pipeline's kind of task, once it is known that it can write a log there."""
    if not isinstance(kind := kind_of(settings), Control):
        raise InputError(f"Logs cannot be written for `kind: {settings.kind}`.")
    check_destination(out, kind.writers)
    return kind


def _is_pipeline(argument: str) -> bool:
    return argument.lower().endswith((".yaml", ".yml")) or Path(argument, "pipeline.yaml").is_file()


def _settings(log: str, env: str | None, overrides: Overrides) -> "PipelineSettings":
    given = [*([f"env={json_text.dumps(env)}"] if env else []), *overrides]
    return load_pipeline(
        log if _is_pipeline(log) else {"name": "log", "data": {"path": log}}, given
    )


def _checkpoint(name: str, settings: "PipelineSettings", has_store: bool) -> "Path | OwnPolicy":
    if name != "champion":
        path = Path(name).expanduser().absolute()
        return (
            OwnPolicy.named(name if names_code(name) else str(path), "--policy", settings) or path
        )
    if not has_store:
        raise InputError(
            "--policy champion needs a pipeline file in place of the environment's id."
        )
    return run_of(settings).registry.version().policy


def _write(folder: Path, out: Path, kind: "Control") -> Reply:
    dataset = Dataset(folder)
    write_log(dataset, out, kind.settings.env, kind.writers)
    episodes, rows = len(dataset.episodes), len(dataset.table)
    mean = float(dataset.episodes["return"].mean())
    data = {"path": out, "episodes": episodes, "transitions": rows, "mean_return": mean}
    text = f"Wrote {episodes:,} episodes ({rows:,} transitions, mean return {mean:.6g}) to {out}."
    return Reply(data, text)


def _describe(summary: "LogSummary", observations: dict[str, str]) -> Iterator[RenderableType]:
    for source in summary.sources[:10]:
        others = f" and {source.files - 1:,} more files" if source.files > 1 else ""
        yield f"{source.file}{others}: {source.format}, {count(source.rows, 'row')}"
        names = {"extra": "in expressions", "end": "episode end", "done": "end of either kind"}
        roles = source.roles | ({"not used": source.unused} if source.unused else {})
        rows = [
            (f"  {names.get(r, r.replace('_', ' '))}", some(c, 24)) for r, c in roles.items() if c
        ]
        yield table(["", ""], rows)
        if source.table:
            yield "  data.columns gives a column another role."
    if len(summary.sources) > 10:
        yield f"... and {len(summary.sources) - 10:,} more logs."
    yield ""
    yield table(["", ""], _figures(summary))
    if observations:
        yield ""
        yield table(["", ""], observations.items())
        yield "data.columns.exogenous and data.columns.setpoints correct these roles."
    if summary.findings:
        yield ""
        yield from (f"{finding.level}: {finding.message}" for finding in summary.findings)


def _figures(summary: "LogSummary") -> Iterator[tuple[str, str]]:
    def spread(figures: dict[str, float]) -> str:
        return ", ".join(f"{name} {value:.6g}" for name, value in figures.items())

    yield "episodes", f"{summary.episodes:,}"
    yield "transitions", f"{summary.transitions:,}, of which {summary.terminals:,} are terminal"
    seen = [f"{summary.observation_size} values"] * bool(summary.observation_size)
    seen += [f"{name}, an image of {shape}" for name, shape in summary.images.items()]
    yield "observation", " and ".join(seen) or "text"
    bounds = ""
    if summary.action_bounds:
        low, high = (
            ", ".join(f"{value:.6g}" for value in (side if len(set(side)) > 1 else side[:1]))
            for side in summary.action_bounds
        )
        bounds = f", from [{low}] to [{high}]"
    parts = summary.action_parts
    by_part = len(parts) <= 8 or summary.action.startswith("mixed")
    yield "action", summary.action + ("" if parts and by_part else bounds)
    yield from ((f"  {name}", part) for name, part in parts.items() if by_part)
    if summary.mean_return is not None:
        yield "return", spread({"mean": summary.mean_return} | summary.returns)
    if summary.kept_return not in (None, summary.mean_return):
        yield "return kept", f"mean {summary.kept_return:.6g}, without the rows that are dropped"
    yield "length", spread(summary.lengths)
    if summary.period:
        yield "period", f"{summary.period:g} s"
    if others := [f"{lines:,} {what}" for what, lines in summary.passed_over.items()]:
        yield "other lines", ", ".join(others)
    if summary.env:
        yield "recorded on", summary.env
    if summary.reference_scores:
        random, expert = summary.reference_scores
        yield "reference", spread({"random": random, "expert": expert})
