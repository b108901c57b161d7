"""`rlpipe runs` and `rlpipe gc`."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated, Any

from cyclopts import Parameter, validators
from cyclopts.types import NonNegativeInt, PositiveInt
from rich.console import RenderableType
from rich.filesize import decimal

from rlpipe.cli.options import Target
from rlpipe.cli.reply import Reply, table
from rlpipe.errors import InputError
from rlpipe.ingest.cache import forget_unused
from rlpipe.stages.rescue import rescue_frames
from rlpipe.store.gc import Collection, collect
from rlpipe.store.runs import RunRecord, list_runs, read_run, run_keys
from rlpipe.store.secrets import redact

Days = Annotated[float, Parameter(validator=validators.Number(gte=0, lte=36500))]


def runs(target: Target, run: str | None = None, *, limit: PositiveInt = 20) -> Reply:
    """List the pipeline's runs, newest first, or show one of them.

    Args:
        run: Show this run's settings and lineage: its id, or the end of it.
        limit: List this many of the newest.
    """
    opened = target.open()
    store, name = opened.store, opened.settings.name
    keys = run_keys(store, name)
    if run is not None:
        matches = [key for key in keys if key.endswith(f"{run}.json")]
        if len(matches) != 1 or (record := read_run(store, matches[0])) is None:
            raise InputError(
                f"{len(matches) or 'No'} runs of {name} have an id that ends in {run!r}. "
                "`rlpipe runs` lists the ids."
            )
        return Reply(record, *_one_run(record))
    records = list_runs(store, name, limit)
    parts = [_listing(records, _flat(opened.settings.as_json()))] if records else []
    if len(keys) > limit:
        parts.append(f"{len(keys) - limit} older runs are not shown. Raise --limit to see them.")
    return Reply({"runs": records}, *parts or [f"{name} has no runs in {store.location}."])


def gc(
    target: Target,
    *,
    dry_run: bool = False,
    keep_days: Days = 7,
    keep_runs: NonNegativeInt = 5,
    frames: bool = False,
) -> Reply:
    """Remove what no version, recent run or live run of any pipeline in the store needs.

    Args:
        dry_run: List what would go, and remove nothing.
        keep_days: Keep what was made or used within this many days.
        keep_runs: Keep what this many of each pipeline's newest runs used.
        frames: Also remove unneeded online frames, and what was set aside as damaged.
    """
    store = target.open().store
    if not dry_run:  # An unfinished stage's frames cannot be read without its run's record.
        going = collect(store, keep_days=keep_days, keep_runs=keep_runs, dry_run=True).removed
        rescue_frames(store, [item.key for item in going if item.kind == "run record"])
    collection = collect(
        store, keep_days=keep_days, keep_runs=keep_runs, frames=frames, dry_run=dry_run
    )
    freed = sum(item.bytes for item in collection.removed)
    cached = forget_unused(dry_run)
    parts = list(_collected(collection, freed))
    if cached:
        verb = "Would free" if dry_run else "Freed"
        parts.append(f"{verb} {decimal(cached)} of this machine's cache of decoded logs.")
    return Reply({**collection.model_dump(), "bytes": freed, "cache_bytes": cached}, *parts)


def _listing(records: list["RunRecord"], current: dict[str, Any]) -> RenderableType:
    rows = []
    for record in records:
        settings = _flat(record.settings)
        differing = [f"{k}={v}" for k, v in settings.items() if redact({k: current.get(k)})[k] != v]
        computed = [name for name, stage in record.stages.items() if not stage.reused]
        rows.append(
            [
                record.id,
                record.command,
                _state(record),
                _duration(record),
                " ".join(computed),
                "\n".join(differing),
            ]
        )
    listing = table(["run (UTC)", "command", "state", "took", "computed", "settings"], rows)
    listing.columns[0].no_wrap = True
    listing.caption, listing.caption_justify = "Settings are those unlike the file's now.", "left"
    return listing


def _one_run(record: "RunRecord") -> Iterator[RenderableType]:
    yield f"Run {record.id}: `{record.command}` on {record.host}, {_state(record)}."
    if record.error:
        yield record.error
    rows = [
        [
            name,
            "reused" if stage.reused else f"{stage.seconds:.1f} s",
            stage.artifact or stage.reason,
            "\n".join(f"{role}: {parent}" for role, parent in stage.parents.items()),
        ]
        for name, stage in record.stages.items()
    ]
    if rows:
        yield from ("", table(["stage", "took", "result", "made from"], rows))
    yield from ("", table(["setting", "value"], _flat(record.settings).items()))


def _state(record: "RunRecord") -> str:
    if record.promoted_version:
        return f"{record.state}, promoted version {record.promoted_version}"
    return f"{record.state}, reused" if record.reused else record.state


def _duration(record: "RunRecord") -> str | None:
    if record.ended is None:
        return None
    return str(timedelta(seconds=round((record.ended - record.started).total_seconds())))


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def _collected(collection: "Collection", freed: int) -> Iterator[RenderableType]:
    if collection.removed:
        rows = [[item.key, item.kind, decimal(item.bytes)] for item in collection.removed]
        yield table(["key", "kind", "size"], rows)
        yield f"{'Would remove' if collection.dry_run else 'Removed'} {decimal(freed)}."
    else:
        yield "Nothing to remove. --keep-days and --keep-runs say what counts as recent."
    if collection.frames_kept:
        size = decimal(sum(item.bytes for item in collection.frames_kept))
        yield f"Kept {size} that no run needs but that cannot be rebuilt. --frames removes it too."
