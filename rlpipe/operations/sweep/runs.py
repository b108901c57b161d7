"""The runs of a sweep: each variant, at each point of the grid, on each seed."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlpipe.config import schema
from rlpipe.config.document import KeyPath, dotted, parse
from rlpipe.config.load import load_pipeline, locate
from rlpipe.config.overrides import check_untrusted
from rlpipe.config.pipeline import PipelineSettings, any_pipeline
from rlpipe.errors import InputError

MOST_RUNS = 1000
_FIXED = ("name", "kind", "seed", "store", "sweep")


@dataclass(frozen=True)
class SweepRun:
    label: str
    """Its row in the comparison, which the runs on the other seeds share."""
    seed: int
    pipeline: str
    overrides: tuple[str, ...]

    @property
    def title(self) -> str:
        return f"{self.label}, seed {self.seed}"


def sweep_overrides(
    seeds: int | None, grid: Sequence[str], variants: Sequence[str] = (), *, trusted: bool = True
) -> list[str]:
    """The sweep's options as overrides of the file's `sweep` section."""
    axes = _named(grid, "[{}]", "--grid", "pretrain.algorithm=iql,cql")
    groups = _named(variants, "{}", "--variant", "'short={finetune.frames: 5000}'")
    if not trusted:
        for key, values in axes.items():
            for value in values:
                check_untrusted(_override(key, value))
    given = {"seeds": seeds, "grid": axes or None, "variants": groups or None}
    return [_override(f"sweep.{key}", value) for key, value in given.items() if value is not None]


def sweep_runs_of(pipeline: str, overrides: Sequence[str]) -> list[SweepRun]:
    """Every run, each with its settings checked.

    Neighbours differ in seed, so those that run at once seldom wait for a stage that they share.
    """
    settings = load_pipeline(pipeline, overrides)
    sweep = settings.sweep
    size = sweep.seeds * max(1, len(sweep.variants)) * math.prod(map(len, sweep.grid.values()))
    if size > MOST_RUNS:
        raise InputError(f"This sweep has {size:,} runs, and the limit is {MOST_RUNS:,}.")
    runs: list[SweepRun] = []
    for label, changes in _rows(settings):
        if fixed := [key for key in changes if key.split(".")[0] in _FIXED]:
            raise InputError(f"A sweep cannot vary `{fixed[0]}`. For seeds, use --seeds.")
        if any(run.label == label for run in runs):
            raise InputError(f"The sweep has {label} twice. List each value once.")
        own = [*overrides, *itertools.starmap(_override, changes.items())]
        try:
            load_pipeline(pipeline, own)
        except InputError as error:
            raise InputError(f"In the sweep's {label}: {error}") from None
        seeds = range(settings.seed, settings.seed + sweep.seeds)
        runs += [SweepRun(label, n, locate(pipeline), (*own, f"seed={n}")) for n in seeds]
    return runs


def _rows(settings: PipelineSettings) -> Iterator[tuple[str, dict[str, Any]]]:
    grid = settings.sweep.grid
    for name, variant in (settings.sweep.variants or {"": None}).items():
        own = dict(_leaves(variant or {}, ()))
        if both := own.keys() & grid.keys():
            raise InputError(f"Both the grid and the variant {name} set `{min(both)}`.")
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            parts = [f"{key}={_plain(value)}" for key, value in point.items()]
            yield " ".join([name, *parts]).strip() or settings.name, own | point


def _leaves(section: Mapping[str, Any], above: KeyPath) -> Iterator[tuple[str, Any]]:
    """A variant changes the keys that it names, and leaves the rest of their sections alone."""
    for key, value in section.items():
        path = (*above, *key.split("."))
        is_section = schema.sections_among(schema.types_at(any_pipeline(), path))
        if isinstance(value, dict) and value and is_section:
            yield from _leaves(value, path)
        else:
            yield dotted(path), value


def _named(options: Sequence[str], template: str, flag: str, example: str) -> dict[str, Any]:
    named = {}
    for option in options:
        key, equals, text = (part.strip() for part in option.partition("="))
        if not (key and equals) or key in named:
            raise InputError(f"{flag} takes each name once, as in {flag} {example}: {option}")
        named[key] = parse(template.format(text), f"{flag} {key}", place=flag).value
    return named


def _override(key: str, value: Any) -> str:
    return f"{key}={json.dumps(value, ensure_ascii=False)}"


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
