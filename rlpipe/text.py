"""Text on its way in and out."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
"""Given a free choice, chardet takes a few accents among digits for some other script."""
INVISIBLE = str.maketrans(dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff\u202a\u202c"))


Cell = float | str | None


def encoding_of(data: bytes) -> str:
    """Python's name for it. ASCII, and what is no text at all, count as UTF-8."""
    import chardet

    found = chardet.detect(
        data, max_bytes=len(data) or 1, include_encodings=ENCODINGS, compat_names=False
    )
    return (found["encoding"] or "utf-8").replace("ascii", "utf-8")


def as_csv(rows: Iterable[Sequence[Cell]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue().encode(errors="replace")


def inert(text: str) -> str:
    """On one line, and never a formula to a spreadsheet."""
    if not text.isprintable():
        text = "".join(letter if letter.isprintable() else " " for letter in text)
    return "'" * text.lstrip().startswith(("=", "+", "-", "@", "'")) + text


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(steps: int, period: float | None) -> str:
    if not period:
        return count(steps, "step")
    units = ("days", 86400), ("hours", 3600), ("minutes", 60)
    unit, size = next((each for each in units if steps * period >= 2 * each[1]), ("seconds", 1))
    return f"{steps * period / size:.3g} {unit} ({count(steps, 'step')})"


def some(names: Sequence[str], most: int = 12) -> str:
    """A list for a message, cut short."""
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def tidy(text: str) -> str:
    """Without padding, invisible marks, and the guards that keep a spreadsheet's cell as text."""
    text = unicodedata.normalize("NFC", text).translate(INVISIBLE).strip()
    guarded = re.fullmatch(r"=\"(.*)\"|'(.*)'|'(.*)", text)
    return guarded[guarded.lastindex or 0].strip() if guarded else text


def folded(text: str) -> str:
    """Texts are compared without regard to case and spacing."""
    return " ".join(tidy(text).casefold().split())


def number(value: float, apart_from: float | None = None) -> str:
    """Four significant digits, or as many more as tell it from a limit that it is compared to."""
    digits = 4
    while digits < 17 and apart_from not in (None, value):
        if _rounded(value, digits) != _rounded(apart_from or 0.0, digits):
            break
        digits += 1
    return _rounded(value, digits)


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def change(share: float) -> str:
    return f"{100 * share:+,.{0 if abs(share) >= 0.1 else 1}f}%"


def _rounded(value: float, digits: int) -> str:
    if value == 0:
        return "0"
    if not 1e-4 <= abs(value) < 1e12:
        return f"{value:.{digits}g}"
    text = f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text
