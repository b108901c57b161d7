"""What a command returns: one JSON object, or text for people."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich.console import RenderableType
from rich.table import Table

from rlpipe.cli.terminal import console_on, printable


class Reply:
    """`data`, a mapping or a pydantic model, under `--json`; else the `parts`, a line each."""

    def __init__(self, data: Any, *parts: RenderableType, status: int = 0) -> None:
        self.data, self.parts, self.status = data, parts, status

    def write(self, out: TextIO, as_json: bool) -> None:
        if as_json:
            from pydantic_core import to_json

            text = to_json(self.data, inf_nan_mode="null")
            print(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2), file=out)
            return
        console = console_on(out)
        for part in self.parts:
            if isinstance(part, str):
                console.print(printable(part), soft_wrap=True)
            else:
                console.print(part)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Cells are shown as they are, never as markup. None is an empty cell."""
    grid = Table(box=None, pad_edge=False, show_header=any(headings))
    for heading in headings:
        grid.add_column(printable(heading), overflow="fold")
    for row in rows:
        grid.add_row(*("" if cell is None else printable(str(cell)) for cell in row))
    return grid
