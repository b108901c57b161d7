"""A table's columns as numbers. An empty cell becomes NaN, and a wrong one infinity."""

import contextlib
import hashlib
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlpipe.data.arrays import LOST, Array, Flags, Indices
from rlpipe.errors import InputError
from rlpipe.formulas.lost import LostReadings
from rlpipe.ingest.decoded import NO_ID, DecodedFileWriter
from rlpipe.ingest.tables.spelling import (
    EITHER,
    MISSING,
    AmbiguousNumberError,
    missing_values_with,
    parse_number,
    split_unit,
)
from rlpipe.spaces.images import looks_like_image
from rlpipe.text import tidy

_IMAGES = " Images are read from Minari, HDF5, npz and d3rlpy files, and not from tables."
PACKED = "BCJNG"
"""How base64 starts an LZ4 frame, in which RLlib packs a pickle."""
LOWEST = -3.4028235e38
"""What float32 cannot hold would become `LOST`, but is a wrong value."""
EMPTY, NOTHING = pa.scalar("", pa.large_string()), pa.scalar(None, pa.large_string())
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
PLAIN = {
    mark: rf"^-?\d+({re.escape(mark)}\d*)?([eE][-+]?\d+)?$" if mark else r"^-?\d+$"
    for mark in (".", ",", None)
}


def is_text(array: Any) -> bool:
    return array.type in (pa.string(), pa.large_string(), pa.string_view())


def distinct(array: Any) -> tuple[list[str], Indices]:
    """The different texts, and which of them each row has."""
    encoded = pc.fill_null(array.cast(pa.large_string()), "").dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


class Cells:
    """Reads one column, a batch at a time, and notes what is odd about it."""

    def __init__(
        self, name: str, writer: DecodedFileWriter, decimal: str | None, measured: bool = False
    ) -> None:
        """Only a `measured` column has lost readings."""
        self.name, self.writer, self.decimal = name, writer, decimal
        self.width = 0
        self._noted: set[str] = set()
        self._text_allowed = False
        self._shared = False
        self._units: set[str] = set()
        """Those of its cells so far, without prefixes. A bare number's is empty."""
        self._is_plain = True
        """So far it has held only numbers as programs write them."""
        self._lost = LostReadings(writer.settings) if measured else None

    def allow_text(self, shared: bool) -> None:
        """For a column of readings, which may never need numbers. It may be `shared` by tags."""
        self._shared = shared
        self._text_allowed = True
        self._noted.add("not-a-number")

    def _where(self, row: int) -> str:
        return f"{'line' if self.writer.header.lines else 'row'} {row}, column {self.name!r}"

    def _note(self, kind: str, row: int, text: str) -> None:
        if kind not in self._noted:
            self._noted.add(kind)
            self.writer.note("warning", kind, f"{self._where(row)}: {text}")

    def numbers(self, array: Any, rows: Indices, lost: Flags | None = None) -> Array:
        """As many numbers for each row as the column's first batch had."""
        lost = np.zeros(len(array), bool) if lost is None else lost
        if (values := self._plain_numbers(array)) is None:
            if self._lost and is_text(array):
                words = pc.utf8_lower(pc.utf8_trim_whitespace(array.cast(pa.string())))
                lost = lost | np.asarray(pc.is_in(words, pa.array(self._lost.texts)))
                array = pc.if_else(lost, None, array)
            values = self._numbers(array, rows)
        gone = lost[:, None] | self._lost.listed(values) if self._lost else lost[:, None]
        if (too_low := values < LOWEST).any():
            values = np.where(too_low, np.inf, values)
        return np.where(gone, LOST, values) if gone.any() else values

    def _plain_numbers(self, array: Any) -> Array | None:
        if is_text(array) and self.decimal == "." and self.width <= 1 and self._is_plain:
            try:
                values = np.asarray(array.cast(pa.float64()).to_numpy(zero_copy_only=False))
            except pa.ArrowInvalid:
                self._is_plain = False
            else:
                self.width = 1
                if np.isfinite(values).all():  # data.missing_values may list the text NaN.
                    return values[:, None]
        return None

    def _numbers(self, array: Any, rows: Indices) -> Array:
        if array.null_count == len(array):
            self.width = self.width or 1
            return np.full((len(array), self.width), np.nan)
        if is_text(array) and not self._text_allowed:
            array = self._lists_in_text(array, rows)
        sizes, shape = np.ones(len(array), np.int64), []
        while type(array.type) in LISTS:
            lengths = pc.fill_null(pc.list_value_length(array), 0).to_numpy()
            running = np.concatenate([[0], np.cumsum(lengths)])
            sizes = np.diff(running[np.cumsum(sizes)], prepend=0)
            shape.append(int(lengths.max(initial=0)))
            array = array.flatten()
        if looks_like_image(tuple(shape), str(array.type)):
            raise InputError(f"column {self.name!r} has shape {tuple(shape)}.{_IMAGES}")
        values = self._scalars(array, np.repeat(rows, sizes) if is_text(array) else rows)
        self.width = self.width or int(np.bincount(sizes[sizes > 0], minlength=2)[1:].argmax()) + 1
        whole = sizes == self.width
        if whole.all():
            return values.reshape(len(sizes), self.width)
        if (odd := ~whole & (sizes > 0)).any():
            text = f"there are {sizes[odd][0]} values, where other rows have {self.width}."
            self._note("lengths-disagree", rows[odd][0], text)
        self.writer.reserve(8 * len(sizes) * self.width)
        table = np.repeat(np.where(odd, np.inf, np.nan)[:, None], self.width, axis=1)
        table[whole] = values[np.repeat(whole, sizes)].reshape(-1, self.width)
        return table

    def _lists_in_text(self, array: Any, rows: Indices) -> Any:
        """`[1, 2]`, and NumPy's `[1. 2.]` and `array([1., 2.])`, as lists."""
        first = (array[0].as_py() or "").strip()
        if not first and len(filled := array.filter(pc.not_equal(array, ""))):
            first = filled[0].as_py().strip()
        if first.startswith(PACKED):
            raise InputError(
                f"column {self.name!r} is packed by RLlib as a pickle, which is never loaded "
                "because that can run code. Export the data again with "
                "`output_compress_columns=[]`."
            )
        if not re.match(r"(?s)(\[|\(.*[, ]|(array|tensor)\()(?!.*\] [A-Z])", first) or (
            parse_number(first, ".") is not None
        ):
            return array
        if (shortened := pc.index(pc.match_substring(array, "..."), True).as_py()) >= 0:
            raise InputError(
                f"{self._where(rows[shortened])}: the list was shortened with '...' when it was "
                "printed, so values are lost. Save it with .tolist(), or as Parquet."
            )
        wrapping = r"dtype=[\w.]+|np\.[a-z]+\d*|array|tensor|[\[\](),;]"
        self.decimal = "."
        items = pc.utf8_trim_whitespace(pc.replace_substring_regex(array, wrapping, " "))
        return pc.utf8_split_whitespace(pc.if_else(pc.equal(items, ""), None, items))

    def _scalars(self, array: Any, rows: Indices) -> Array:
        kind = array.type
        if is_text(array):
            return self._parse(array.cast(pa.large_string()), rows)
        if kind == pa.float32():
            return np.asarray(array.to_numpy(zero_copy_only=False))
        if pa.types.is_nested(kind) or "binary" in str(kind) or pa.types.is_temporal(kind):
            images = _IMAGES if "binary" in str(kind) else ""
            raise InputError(f"column {self.name!r} holds {kind}, not numbers.{images}")
        return np.asarray(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))

    def _parse(self, array: Any, rows: Indices) -> Array:
        quick = pc.if_else(pc.equal(array, EMPTY), NOTHING, array)
        if self.decimal == "." or not pc.any(pc.match_substring(array, ".")).as_py():
            with contextlib.suppress(pa.ArrowInvalid):
                return self._cast(quick)
        # Some cells are spelt in other ways, and those are looked at one by one.
        odd = ~np.asarray(pc.fill_null(pc.match_substring_regex(quick, PLAIN[self.decimal]), False))
        values = self._cast(pc.if_else(odd, NOTHING, array)).copy()
        texts, which = distinct(array.filter(odd))
        first_rows = rows[odd][np.unique(which, return_index=True)[1]]
        parsed = self._with_units(texts, first_rows, plain=(~odd).sum(), counts=np.bincount(which))
        values[odd] = parsed[which]
        wrong = np.isinf(values)
        if not (self.width or self._text_allowed or np.isfinite(values).any()) and wrong.sum() > 1:
            raise InputError(
                f"column {self.name!r} holds text, such as {array[wrong.argmax()].as_py()[:60]!r}, "
                "where numbers are needed. Give it as numbers, or choose other columns in "
                "data.columns."
            )
        return values

    def _with_units(self, texts: list[str], rows: Indices, plain: int, counts: Indices) -> Array:
        """`plain` cells are bare numbers. Among mostly those, a word after a number is damage."""
        if "%" in self.name:  # `30 %` under `Value (%)` repeats the column's unit, and is no share.
            texts = [re.sub(r"(?<=\d)\s+%\s*$", "", text) for text in texts]
        splits = [split_unit(text) for text in texts]
        if plain or (self.width and "K" not in self._units):  # There, K is a dashboard's thousand.
            splits = [(s[0], "", 1e3) if s and s[1] == "K" else s for s in splits]
            self._units |= {""} if any(s and not s[1] for s in splits) else set()
        usual = self._shared or any(self._units) or counts[[bool(s) for s in splits]].sum() > plain
        values = np.empty(len(texts))
        for place, (text, split, row) in enumerate(zip(texts, splits, rows, strict=True)):
            number, unit, factor = split if split and (usual or not split[1]) else (text, None, 1)
            values[place] = self._one(number, row) * factor
            if unit is not None and np.isfinite(values[place]):
                self._check_unit(text, unit, values[place] if factor != 1 else None, row)
        return values

    def _check_unit(self, text: str, unit: str, scaled: float | None, row: int) -> None:
        self._units.add(unit)
        if len(self._units) > 1 and not self._shared:
            raise InputError(
                f"{self._where(row)}: {text!r} is in another unit than the cells before it. Export "
                "the column in one unit, or without any."
            )
        if scaled is not None:
            self._note(
                "units", row, f"{text!r} is read as {scaled:g} {unit}, as are others like it."
            )

    def _cast(self, array: Any) -> Array:
        array = pc.replace_substring(array, ",", ".") if self.decimal == "," else array
        return np.asarray(array.cast(pa.float64()).to_numpy(zero_copy_only=False))

    def _one(self, text: str, row: int) -> float:
        try:
            value = parse_number(text, self.decimal)
        except AmbiguousNumberError:
            raise InputError(
                f"{self._where(row)}: {text!r} may hold a decimal mark or a thousands separator. "
                "Set data.decimal to '.' or ','."
            ) from None
        if value is None:
            setting = missing_values_with(self.writer.settings, [text.strip()[:60]])
            advice = f" If it stands for a lost reading, set `{setting}`."
            self._note("not-a-number", row, f"{text[:60]!r} is not a number.{advice}")
            return np.inf
        if "%" in text:
            self._note("percent", row, f"{text!r} is read as {value:g}, and so are others like it.")
        elif (either := EITHER.fullmatch(text)) and either[1] != self.decimal:
            self._note("thousands", row, f"{text!r} is read as {value:g}. See data.decimal.")
        return value


def identifiers(array: Any) -> Indices:
    """A number for each name of an episode, the same in any file and in any type of column."""
    if pa.types.is_integer(array.type):
        return np.asarray(pc.fill_null(array.cast(pa.int64(), safe=False), NO_ID).to_numpy())
    if "binary" in str(array.type) or pa.types.is_nested(array.type):
        array = pa.array([None if value is None else repr(value) for value in array.to_pylist()])
    texts, which = distinct(array)
    return np.array([_identifier(" ".join(tidy(text).split())) for text in texts], np.int64)[which]


def _identifier(text: str) -> int:
    if text.casefold() in MISSING:
        return NO_ID
    if whole := re.fullmatch(r"(-?[0-9]{1,18})([.,]0)?", text):
        return int(whole[1])
    # Names such as run_9 and run_10 keep their order.
    counter = re.search(r"(0|[1-9][0-9]{0,8})\Z", text)
    stem, number = (text[: counter.start()], counter[0]) if counter else (text, "")
    digest = hashlib.sha256((stem + ("#" if number else "")).encode()).digest()
    return (int.from_bytes(digest[:8]) >> 2) + int(number or 0)
