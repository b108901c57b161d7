"""Stretches of CSV in which each line is a plain row. Arrow splits those ten times as quickly."""

from typing import Any

import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

SHORTEST = 50_000
"""For fewer characters, starting Arrow's reader costs more than it saves."""


def count_lines(text: str) -> int:
    returns = text.count("\r") - text.count("\r\n") if "\r" in text else 0
    return text.count("\n") + returns + (not text.endswith(("\n", "\r")))


def split_regular(text: str, delimiter: str, size: int, places: list[int]) -> Any:
    """The columns at these places, if each line has `size` cells as `Splitter` would find them."""
    if len(text) < SHORTEST or delimiter == " " or not delimiter.isascii():
        return None
    if "\0" in text or ' "' in text:
        return None
    text += "" if text.endswith(("\n", "\r")) else "\n"
    lines = count_lines(text)
    # A quotation mark that is open at the end swallows this row.
    data = (text + delimiter * (size - 1) + "\n").encode()
    names = list(map(str, range(size)))
    wanted = [names[place] for place in places]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != lines + 1:
        return None
    columns = [column.combine_chunks()[:lines] for column in table.columns]
    if f"{delimiter} " in text or "\n " in text or text.startswith(" "):
        columns = [pyarrow.compute.ascii_ltrim(column, " ") for column in columns]
    return columns
