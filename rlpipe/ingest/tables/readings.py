"""A table's single readings, as records of (time, tag, value) for `pivot` to turn."""

import hashlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlpipe.data.arrays import LOST, Array
from rlpipe.errors import InputError
from rlpipe.formulas.columns import Path, label, named, unknown_column
from rlpipe.formulas.expression import Expression, conditions_of, expressions_of, variables_of
from rlpipe.ingest.decoded import NO_ID, DecodedFileWriter, Mark
from rlpipe.ingest.names import tag_among
from rlpipe.ingest.tables.batch import TableBatch
from rlpipe.ingest.tables.cells import distinct, is_text
from rlpipe.ingest.tables.columns import FirstCells
from rlpipe.ingest.tables.header import name_in
from rlpipe.ingest.tables.layouts import Channel
from rlpipe.ingest.tables.quality import is_quality
from rlpipe.ingest.tables.roles import usual_columns
from rlpipe.ingest.tables.wide import column_of
from rlpipe.text import folded

MOST_TAGS = 100_000
OTHER_TEXT = -1


def compared_texts(expressions: dict[str, Expression]) -> list[str]:
    """A reading's `text` is its place in this list."""
    return sorted({each.text for each in variables_of(expressions) if each.text is not None})


class ReadingsTable:
    def __init__(
        self, channels: list[Channel], sample: FirstCells, writer: DecodedFileWriter
    ) -> None:
        self._writer, data, first = writer, writer.settings, channels[0]
        paths, expressions = list(sample), expressions_of(data)
        self._texts = compared_texts(expressions)
        self._episode = _episode_columns(sample, data.columns.episode, first)
        # A column that no setting names is only listed, unless it is all that the file has.
        self._channels = [c for c in channels if c.tag or tag_among([c.name], data)] or [first]
        for channel in channels:
            if not channel.tag and channel.values[0] not in self._episode:
                self._id(channel.name)
        # The parts of data.keep that are about a reading's own columns judge single readings.
        own = [path for path in paths if first.tag or is_quality(label(path))]
        self._conditions = [
            condition
            for condition in conditions_of(data)
            if all(named(variable.column, own) for variable in condition.variables)
        ]
        self._variables = {
            variable: column_of(variable, paths, "data.keep")
            for condition in self._conditions
            for variable in condition.variables
        }
        self.held: set[Path] = set()
        self.measured = {path for channel in self._channels for path in channel.values}
        self.used = {path for each in self._channels for path in (*each.time, *each.tag)}
        self.used |= {*self.measured, *self._episode, *(p for p, _ in self._variables.values())}
        roles = {"tag": first.tag, "value": first.values * bool(first.tag), "time": first.time}
        roles |= {"episode": self._episode} if self._episode else {}
        writer.header.roles = {role: list(map(label, each)) for role, each in roles.items()}
        writer.header.applied = [condition.text for condition in self._conditions]

    def add(self, batch: TableBatch) -> None:
        first = self._channels[0]
        for channel in self._channels:
            batch.coalesce(channel.values)
        columns = {each: batch.variable(*source) for each, source in self._variables.items()}
        marks = np.zeros(len(batch.rows), np.uint8)
        for condition in self._conditions:
            marks[~condition.holds(columns, np.ones(len(marks), bool))] = Mark.NOT_KEPT.value
        for channel in self._channels:
            path = channel.values[0]
            batch.cells(path).allow_text(shared=bool(channel.tag))
            if (values := batch.numbers([path])).shape[1] > 1:
                raise InputError(f"column {label(path)!r} should hold one value in each row.")
            fields = batch.times(channel.time) | {"row": batch.rows, "value": values[:, 0]}
            fields |= {"marks": fields["marks"] | marks, "text": self._text(batch, path)}
            fields |= {"episode": batch.ids(self._episode)} if self._episode else {}
            if channel.tag and channel.name:  # What is unavailable has no further readings.
                gone = np.isnan(values[:, 0]) & (batch.numbers(first.values[:1])[:, 0] == LOST)
                fields["value"] = np.where(gone, LOST, fields["value"])
            # Only where a row is one reading is an empty cell a fault.
            filled = ~np.isnan(fields["value"]) | (not channel.name)
            fields["tag"] = self._tags(batch, channel, filled)
            self._remember_texts(batch, path, fields)
            if filled.any():
                self._writer.add(**{name: each[filled] for name, each in fields.items()})

    def _id(self, name: str) -> int:
        tags = self._writer.header.tags
        if name and name not in tags:
            tags[name] = int.from_bytes(hashlib.sha256(name.casefold().encode()).digest()[:7])
        if len(tags) > MOST_TAGS:
            raise InputError(f"it has over {MOST_TAGS:,} tags, the limit. See data.columns.tag.")
        return tags.get(name, NO_ID)

    def _tags(self, batch: TableBatch, channel: Channel, filled: Array) -> Array:
        if not channel.tag:
            return np.full(len(filled), self._id(channel.name))
        pieces = [batch.array(path).cast(pa.string()) for path in channel.tag]
        pieces += [channel.name] * bool(channel.name)
        texts, which = distinct(pc.if_else(filled, pc.binary_join_element_wise(*pieces, "."), ""))
        names = (re.sub(r"^(\d+)\.0$", r"\1", name_in(text)) for text in texts)
        return np.array(list(map(self._id, names)), np.int64)[which]

    def _text(self, batch: TableBatch, path: Path) -> Array:
        if not self._texts:
            return np.full(len(batch.rows), OTHER_TEXT)
        texts = pc.utf8_lower(pc.utf8_trim_whitespace(batch.array(path).cast(pa.string())))
        wordy = pc.fill_null(pc.match_substring_regex(texts, r"[^\d.,-]"), False)
        places = (
            pc.fill_null(pc.index_in(texts, pa.array(self._texts)), OTHER_TEXT).to_numpy().copy()
        )
        words, which = distinct(texts.filter(wordy))
        known = {text: place for place, text in enumerate(self._texts)}
        found = np.array([known.get(folded(word), OTHER_TEXT) for word in words], np.int64)
        places[wordy.to_numpy(zero_copy_only=False)] = found[which]
        return np.asarray(places)

    def _remember_texts(self, batch: TableBatch, path: Path, fields: dict[str, Array]) -> None:
        """Each tag's first value that is no number, to show if the tag turns out to need them."""
        array, kept = batch.array(path), fields["marks"] & Mark.NOT_KEPT.value == 0
        rows = np.flatnonzero(np.isposinf(fields["value"]) & kept & is_text(array))
        tags, firsts = np.unique(fields["tag"][rows], return_index=True)
        for tag, first in zip(tags.tolist(), firsts, strict=True):
            self._writer.header.words.setdefault(tag, array[rows[first]].as_py().strip()[:60])


def _episode_columns(sample: FirstCells, given: list[str] | None, first: Channel) -> list[Path]:
    free = [path for path in sample if path not in (*first.time, *first.values, *first.tag)]
    if given is None:
        return usual_columns("episode", free, sample, [])
    if unknown := [name for name in given if not named(name, list(sample))]:
        raise InputError(f"data.columns.episode: {unknown_column(unknown[0], list(sample))}")
    return [path for name in given for path in named(name, list(sample))]
