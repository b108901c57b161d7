"""From readings, each of one tag at its own time, to rows on a time grid with a column per tag."""

from collections.abc import Iterator
from pathlib import Path as FilePath

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.data.arrays import LOST, Array, Indices
from rlpipe.data.dataset import blocks
from rlpipe.errors import InputError
from rlpipe.formulas.columns import Path
from rlpipe.formulas.expression import conditions_of, expressions_of
from rlpipe.ingest.decoded import DecodedFile, DecodedFileWriter, check_size
from rlpipe.ingest.findings import Place
from rlpipe.ingest.log import Log
from rlpipe.ingest.tables.columns import FirstCells
from rlpipe.ingest.tables.grid import GAP, phase, points_of, require_rows
from rlpipe.ingest.tables.readings import compared_texts
from rlpipe.ingest.tables.roles import FLAG_ROLES
from rlpipe.ingest.tables.series import Series, gather, only_on_change, usual_spacing
from rlpipe.ingest.tables.wide import WideTable
from rlpipe.text import count, some

SILENCE = 20
"""Where no tag has a reading for this many of the usual intervals, the historian was down."""


def _for_tags(data: DataSettings, applied: list[str]) -> DataSettings:
    left = [f"({each.text})" for each in conditions_of(data) if each.text not in applied]
    off = ["time", "step", "episode", "next_observation"]
    off += [role for role in FLAG_ROLES if getattr(data.columns, role) is None]
    columns = data.columns.changed(**{role: [] for role in off})
    return data.changed(columns=columns, keep=" and ".join(left) or None)


class Pivot:
    def __init__(self, log: Log, path: FilePath) -> None:
        self.log, self.data = log, log.data
        self.writer = DecodedFileWriter(path, _for_tags(log.data, log.header.applied))
        names = {tag: name for name, tag in reversed(log.header.tags.items())}
        self.tags: dict[Path, int] = {(name,): tag for tag, name in reversed(names.items())}
        # By name, since which tag comes first in the file differs from export to export.
        sample = FirstCells({tag: [] for tag in sorted(self.tags)})
        try:
            self.steps = WideTable(sample, self.writer)
        except InputError as error:
            how = "has one reading on each row" if log.header.roles["tag"] else "is joined by time"
            raise type(error)(
                f"{log.place()}: it {how}, so its tags are the columns, and {error}"
            ) from None
        self.steps.describe(lambda _: 1)
        self.compared = compared_texts(expressions_of(log.data))
        self.absent: dict[Path, int] = {}
        self.origins: list[Indices] = []

    def run(self) -> Log:
        log, data = self.log, self.data
        numeric = {path for paths in self.steps.roles.values() for path in paths}
        numeric |= {path for path, variable in self.steps.extra if variable.text is None}
        wanted = {path: tag for path, tag in self.tags.items() if path in self.steps.used}
        measured = {path: path not in self.steps.roles["action"] for path in numeric}
        episodes = gather(log, wanted, measured)
        every = [series for tags in episodes.values() for series in tags.values()]
        self.spacing = data.grid or usual_spacing(every)
        if not data.grid:
            text = f"its readings are put on a grid of {self.spacing:g}, their usual interval. "
            log.note("warning", "grid", text + "data.grid sets another.")
        self._choose_held(list(episodes.values()))
        self.texts = log.column("text") if self.compared else np.zeros(0)
        sampled = [series for series in every if not series.held] or every
        self.origin = phase(np.concatenate([s.times[:100_000] for s in sampled]), self.spacing)
        self.bridge = data.max_gap / self.spacing + 1e-9 if data.max_gap else 0.0
        for episode, tags in episodes.items():
            if len(tags) == len(wanted):
                for points in self._points(list(tags.values())):
                    self._add(episode, tags, self.origin + points * self.spacing)
        self._report(every)
        return self._log()

    def _choose_held(self, episodes: list[dict[Path, Series]]) -> None:
        held = self.steps.held
        if not self.data.hold:
            for path in sorted({path for tags in episodes for path in tags}):
                if only_on_change([tags[path] for tags in episodes if path in tags], self.spacing):
                    held.add(path)
            if held:
                text = (
                    f"{some(sorted(path[0] for path in held))} have fewer readings than the grid "
                    "has points, so each keeps its last value. data.hold names the tags that do."
                )
                self.log.note("warning", "held-tags", text)
        for tags in episodes:
            for path, series in tags.items():
                series.held = path in held

    def _points(self, series: list[Series]) -> Iterator[Array]:
        """Those at which a tag that is not held has a reading, a block at a time."""
        sampled = [each for each in series if not each.held]
        ticks = ((each.times - self.origin) / self.spacing for each in sampled or series)
        row_bytes, points = 8 * len(series) + 48, np.zeros(0)
        for own in ticks:
            bridge = self.bridge if sampled else 0.0
            points = np.union1d(points, points_of(own, bridge, row_bytes, self.data))
        if not sampled:
            bridge = self.bridge or np.inf
            if not (self.data.hold or self.bridge) and len(points) > 1:
                bridge = SILENCE * np.quantile(np.diff(points), 0.75, method="lower")
            points = points_of(points, bridge, row_bytes, self.data)
        check_size(len(points) * row_bytes, self.data)
        for block in blocks(len(points), row_bytes):
            yield points[block]

    def _add(self, episode: int, tags: dict[Path, Series], times: Array) -> None:
        half = self.spacing / 2
        found, apart, moments = {}, np.full(len(times), np.inf), times.copy()
        origins = np.zeros(len(times), np.int64)
        any_sampled = not all(series.held for series in tags.values())
        for path, series in sorted(tags.items(), key=lambda each: each[1].held):
            # A held value that changes with readings which are a little late belongs to them.
            found[path] = at = series.at(moments if series.held else times, half, self.bridge)
            distance = np.where(at >= 0, np.abs(series.times[at] - times), np.inf)
            if not (series.held and any_sampled):
                nearer = distance < apart
                apart[nearer], origins[nearer] = distance[nearer], series.rows[at[nearer]]
            if not series.held:
                moments[nearer] = np.maximum(times, series.times[at])[nearer]
        values = {}
        for path, series in tags.items():
            at = found[path]
            values[path] = np.where(at >= 0, series.values[at], LOST)
            series.used[at[at >= 0]] = True
            inside = (at < 0) & (times > series.times[0]) & (times < series.times[-1])
            self.absent[path] = self.absent.get(path, 0) + int(inside.sum())
        fields = {
            role: np.stack([values[path] for path in paths], axis=1)
            for role, paths in self.steps.roles.items()
        }
        extra = []
        for path, variable in self.steps.extra:
            column = values[path]
            if variable.text is not None:
                texts = self.texts[tags[path].rows[found[path]]]
                column = np.where(column == LOST, LOST, texts == self.compared.index(variable.text))
            extra.append(column)
        fields |= {"extra": np.stack(extra, axis=1)} if extra else {}
        fields |= {"episode": np.full(len(times), episode)} if "episode" in self.log else {}
        self.origins.append(origins)
        self.writer.add(time=times, marks=np.zeros(len(times), np.uint8), **fields)

    def _report(self, series: list[Series]) -> None:
        used = sum(int((each.used & (each.values != LOST)).sum()) for each in series)
        readable = sum(int((each.values != LOST).sum()) for each in series)
        self.log.findings.drop(readable - used, "a reading between the grid's points")
        require_rows(self.log, rows := self.writer.header.rows, self.spacing)
        text = f"{count(used, 'reading')} of {count(len(self.absent), 'tag')} make {rows:,} rows."
        self.log.note("info", "grid", text)
        for path, absent in self.absent.items():
            if absent:
                text = (
                    f"it has no reading near {count(absent, 'grid point')}, where the episode is "
                    "cut. data.hold keeps a tag's last value, and data.max_gap does so for a while."
                )
                place = Place(file=self.log.place().file, column=path[0])
                self.log.findings.add("warning", "missing-readings", text, place)
        for level, kind, text in self.writer.header.notes:
            self.log.note(level, kind, text)

    def _log(self) -> Log:
        long, header = self.log, self.writer.header
        how = " with one reading on each row" if long.header.roles["tag"] else ", joined by time"
        header.format = long.header.format + how
        header.table, header.dated, header.held = True, long.header.dated, {}
        header.zoned, header.yearless = long.header.zoned, long.header.yearless
        header.roles |= long.header.roles
        header.unused = [path[0] for path in self.tags if path not in self.steps.used]
        header.unused += long.header.unused
        left = self.writer.settings.changed(grid=None, hold=[], max_gap=GAP * self.spacing)
        decoded = DecodedFile(long.decoded.label, header, self.writer.path)
        log = Log(decoded, long.files, left, long.findings)
        records = long.record_numbers(np.concatenate(self.origins))
        log.computed = {
            "time": log.column("time"),
            "row": long.decoded.column("row")[records],
            "file": np.searchsorted([file.first for file in long.files], records, "right") - 1,
        }
        log.rows_read, log.cuts = long.rows_read, long.cuts
        return log
