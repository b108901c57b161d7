"""The columns of a table with one reading on each row, as records for `pivot` to turn."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlpipe.config.data import ColumnSettings
from rlpipe.data.arrays import Array
from rlpipe.errors import InputError
from rlpipe.formulas.columns import Path, label, named, unknown_column
from rlpipe.formulas.expression import Expression, expressions_of, variables_of
from rlpipe.ingest.decoded import NO_ID, DecodedFileWriter, Mark
from rlpipe.ingest.names import READING_NAMES
from rlpipe.ingest.tables.batch import TableBatch
from rlpipe.ingest.tables.cells import distinct, is_text
from rlpipe.ingest.tables.columns import FirstCells
from rlpipe.ingest.tables.header import name_in
from rlpipe.ingest.tables.roles import stem_of, usual_columns
from rlpipe.ingest.tables.spelling import is_date
from rlpipe.ingest.tables.wide import column_of
from rlpipe.text import folded

MOST_TAGS = 100_000
OTHER_TEXT = -1


def reading_columns(sample: FirstCells, mapped: ColumnSettings) -> dict[str, list[Path]] | None:
    """The tag, value, time and perhaps episode, if the table has such columns."""
    paths = list(sample)
    found: dict[str, list[Path]] = {}
    if mapped.tag and not any(named(name, paths) for name in mapped.tag):
        wide = any(named(name, paths) for name in mapped.action or [])
        if mapped.value and not wide and bool(named(mapped.value[0], paths)):
            raise InputError(f"data.columns.tag: {unknown_column(mapped.tag[0], paths)}")
        return None  # The folder may hold tables of both shapes.
    for role in ("tag", "value", "time", "step", "episode"):
        free = [path for path in paths if not any(path in each for each in found.values())]
        if (given := getattr(mapped, role)) is None:
            found[role] = _usual(role, free, sample)
        elif unknown := [name for name in given if not named(name, paths)]:
            if mapped.tag or mapped.value:
                raise InputError(f"data.columns.{role}: {unknown_column(unknown[0], paths)}")
            return None
        else:
            found[role] = [path for name in given for path in named(name, paths)]
    steps = found.pop("step")
    found["time"] = found["time"] or steps or [p for p in paths if is_date(sample.first(p))][:1]
    if lacking := [role for role in ("tag", "value", "time") if not found[role]]:
        if mapped.tag or mapped.value:
            raise InputError(
                f"a table with one reading on each row needs a {lacking[0]} column. Name it in "
                f"data.columns.{lacking[0]}."
            )
        return None
    if len(found["value"]) > 1:
        raise InputError("data.columns.value should be one column.")
    return {role: columns for role, columns in found.items() if columns}


def _usual(role: str, paths: list[Path], sample: FirstCells) -> list[Path]:
    if role not in READING_NAMES:
        return usual_columns(role, paths, sample, [])
    stems = {stem_of(label(path)): path for path in reversed(paths)}
    return [stems[name] for name in READING_NAMES[role].split() if name in stems][:1]


def compared_texts(expressions: dict[str, Expression]) -> list[str]:
    """A reading's `text` is its place in this list."""
    return sorted({each.text for each in variables_of(expressions) if each.text is not None})


class LongTable:
    def __init__(
        self, columns: dict[str, list[Path]], sample: FirstCells, writer: DecodedFileWriter
    ) -> None:
        self._columns, self._writer = columns, writer
        paths, expressions = list(sample), expressions_of(writer.settings)
        self._texts = compared_texts(expressions)
        # The parts of data.keep that are about this table's columns judge single readings.
        self._conditions = [
            condition
            for condition in (expressions["keep"].conditions() if "keep" in expressions else [])
            if all(named(variable.column, paths) for variable in condition.variables)
        ]
        self._variables = {
            variable: column_of(variable, paths, "data.keep")
            for condition in self._conditions
            for variable in condition.variables
        }
        self.measured = set(columns["value"])
        self.held: set[Path] = set()
        self.used = {path for each in columns.values() for path in each}
        self.used |= {path for path, _ in self._variables.values()}
        writer.header.roles = {role: list(map(label, each)) for role, each in columns.items()}
        writer.header.applied = [condition.text for condition in self._conditions]

    def fields(self, batch: TableBatch) -> dict[str, Array]:
        (path,) = self._columns["value"]
        batch.cells(path).allow_text()
        values = batch.numbers([path])
        if values.shape[1] > 1:
            raise InputError(f"column {label(path)!r} should hold one value in each row.")
        fields = batch.times(self._columns["time"])
        fields |= {"tag": self._tags(batch), "value": values[:, 0], "text": self._text(batch, path)}
        if "episode" in self._columns:
            fields["episode"] = batch.ids(self._columns["episode"])
        columns = {each: batch.variable(*source) for each, source in self._variables.items()}
        for condition in self._conditions:
            kept = condition.holds(columns, np.ones(len(values), bool))
            batch.marks[~kept] |= Mark.NOT_KEPT.value
        self._remember_texts(batch, path, fields)
        return fields

    def _tags(self, batch: TableBatch) -> Array:
        pieces = [batch.array(path).cast(pa.string()) for path in self._columns["tag"]]
        texts, which = distinct(pc.binary_join_element_wise(*pieces, "."))
        tags, ids = self._writer.header.tags, []
        for name in map(name_in, texts):
            if name and name not in tags:
                tags[name] = int.from_bytes(hashlib.sha256(name.casefold().encode()).digest()[:7])
            ids.append(tags.get(name, NO_ID))
        if len(tags) > MOST_TAGS:
            raise InputError(f"it has over {MOST_TAGS:,} tags, the limit. See data.columns.tag.")
        return np.array(ids, np.int64)[which]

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
        array, kept = batch.array(path), batch.marks & Mark.NOT_KEPT.value == 0
        rows = np.flatnonzero(np.isposinf(fields["value"]) & kept & is_text(array))
        tags, firsts = np.unique(fields["tag"][rows], return_index=True)
        for tag, first in zip(tags.tolist(), firsts, strict=True):
            self._writer.header.words.setdefault(tag, array[rows[first]].as_py().strip()[:60])
