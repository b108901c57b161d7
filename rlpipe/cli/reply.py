"""What a command returns: one JSON object, or text for people."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from rich.console import RenderableType
from rich.table import Table

from rlpipe.cli.terminal import console_on, printable


@dataclass(frozen=True)
class Reply:
    json: str | None = None
    parts: Sequence[RenderableType] = ()
    status: int = 0

    def write(self, out: TextIO) -> None:
        if self.json is not None:
            print(self.json, file=out)
        console = console_on(out)
        for part in self.parts:
            if isinstance(part, str):
                console.print(printable(part), soft_wrap=True)
            else:
                console.print(part)


def reply(as_json: bool, data: Any, *parts: RenderableType, status: int = 0) -> Reply:
    """`data`, a mapping or a pydantic model, under `--json`; else the `parts`, a line each."""
    if not as_json:
        return Reply(parts=parts, status=status)
    from pydantic_core import to_json

    plain = json.loads(to_json(data, inf_nan_mode="null"), parse_constant=lambda _: None)
    return Reply(json.dumps(plain, indent=2), status=status)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Cells are shown as they are, never as markup. None is an empty cell."""
    grid = Table(box=None, pad_edge=False, show_header=any(headings))
    for heading in headings:
        grid.add_column(printable(heading), overflow="fold")
    for row in rows:
        grid.add_row(*("" if cell is None else printable(str(cell)) for cell in row))
    return grid
