"""Numbers, their units and flags, as people, spreadsheets and dashboards write them."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable

from rlpipe.config.data import DataSettings
from rlpipe.text import tidy

MISSING = {"", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "<na>", "nat", "-", "--", "\\n"}
FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "wahr", "vrai", "verdadero", "ja", "oui"), 1.0),
    **dict.fromkeys(
        ("false", "f", "no", "n", "off", "falsch", "faux", "falso", "nein", "non"), 0.0
    ),
}
MINUS = str.maketrans(dict.fromkeys("\u2212\u2013\u2012\u2011\u2010", "-"))
ONES = str.maketrans("23456789", "1" * 8)
CURRENCY = re.compile(r"^(-?)\s*[$€£¥]\s*|\s*[$€£¥]$")
PLAIN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.ASCII)
GROUPED = re.compile(
    r"(?P<whole>[-+]?[1-9]\d{0,2}(?P<group>[., '\u2019])(\d{2,3}(?P=group))*\d{3})"
    r"((?!(?P=group))(?P<mark>[.,])(?P<fraction>\d*))?",
    re.ASCII,
)
EITHER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}", re.ASCII)
"""1.234 and 1,234 are each a thousand in one country and about one in another."""
VALUE = re.compile(
    r"\s*([-+]?\d+([.,]\d*)?\s*$|[\[{].*\d|\d+[-/.:]\d|\d\d?[- ][A-Za-z]{3}[- ]\d\d)",
    re.DOTALL | re.ASCII,
)
DATE = re.compile(r"\d([-/.])\d\d?\1\d|\d[- ][A-Za-z]{3}[- ]\d\d|\d:\d\d")
DIGIT = re.compile(r"\d")
PREFIXES = {
    **{"n": 1e-9, "μ": 1e-6, "u": 1e-6, "m": 1e-3, "c": 1e-2, "h": 1e2, "k": 1e3, "K": 1e3},
    **{"M": 1e6, "G": 1e9, "T": 1e12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40},
}
SCALED = "W Wh VA VAh VAr var V A Ah Ω Pa bar Hz J N Nm g m L l s B b bps W/m2 g/h g/s L/h B/s b/s"
"""The units that take a prefix."""
OTHERS = {
    **dict.fromkeys(("sec", "secs", "second", "seconds"), ("s", 1.0)),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), ("s", 60.0)),
    **dict.fromkeys(("h", "hour", "hours"), ("s", 3600.0)),
    **dict.fromkeys(("day", "days"), ("s", 86400.0)),
    **dict.fromkeys(("week", "weeks"), ("s", 604800.0)),
    **{"t": ("g", 1e6), "k": ("", 1e3), "Mil": ("", 1e6), "Bil": ("", 1e9), "Tri": ("", 1e12)},
}
UNITS = {
    prefix + unit: (unit, factor)
    for prefix, factor in (*PREFIXES.items(), ("", 1.0))
    for unit in SCALED.split()
} | OTHERS
WITH_UNIT = re.compile(
    r"\s*([-+\u2212]?\d[\d.,' ]*?(?:[eE][-+]?\d+)?)\s*((?:[^\W\d_]|°|%[A-Z])\S{0,11})\s*"
)
MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9}
MONEY = re.compile(rf"\s*(-?[$€£¥]-?[\d.,]+) ?([{''.join(MULTIPLES)}])\s*")


class AmbiguousNumberError(ValueError):
    pass


def split_unit(text: str) -> tuple[str, str, float] | None:
    """The number, the unit without its prefix, and what the prefix multiplies by: `1.2 kW`."""
    if money := MONEY.fullmatch(text):
        return money[1], "", MULTIPLES[money[2]]
    if len(text) > 60 or not (found := WITH_UNIT.fullmatch(unicodedata.normalize("NFKC", text))):
        return None
    number, unit = found.groups()
    # Without a space, an unknown word after a number is more likely damage or a name.
    if unit in UNITS or unit[0] in "°%" or found.end(1) < found.start(2):
        return number, *UNITS.get(unit, (unit, 1.0))
    return None


def is_value(cell: str) -> bool:
    """Whether a cell is a number, a list or a time, and so no name."""
    if VALUE.match(cell):
        return True
    number = (split_unit(cell) or [cell])[0] if " " in cell or "°" in cell else cell
    return bool(DIGIT.search(cell)) and parse_number(number, ".") is not None


def is_date(cell: str) -> bool:
    """Or a time of day."""
    if len(cell) > 50 or not DATE.search(cell) or cell.lstrip().startswith(("[", "{")):
        return False
    return sum(map(str.isalpha, cell)) <= sum(map(str.isdigit, cell))


def missing_values_with(data: DataSettings, more: Iterable[float | str]) -> str:
    """The setting, to paste."""
    written = [
        json.dumps(each, ensure_ascii=False) if isinstance(each, str) else f"{each:.10g}"
        for each in (*data.missing_values, *more)
    ]
    return f"data.missing_values: [{', '.join(written)}]"


def _bare(text: str) -> tuple[str, float]:
    """The digits, and what to multiply them by."""
    text, factor = unicodedata.normalize("NFKC", tidy(text)).translate(MINUS).casefold(), 1.0
    if text.startswith("(") and text.endswith(")"):
        text, factor = text[1:-1], -1.0
    elif text.endswith("-") and text[-2:-1].isdigit():
        text, factor = text[:-1], -1.0
    if text.endswith("%"):
        text, factor = text[:-1].rstrip(), factor / 100
    return CURRENCY.sub(lambda match: match[1] or "", text), factor


def parse_number(text: str, decimal: str | None) -> float | None:
    """NaN for an empty cell, and None for text that is no number."""
    text, factor = _bare(text)
    if text in MISSING:
        return math.nan
    if text in FLAGS:
        return FLAGS[text]
    if text.lstrip("+-") in ("inf", "infinity"):
        return math.inf
    if either := EITHER.fullmatch(text):
        if decimal is None:
            raise AmbiguousNumberError(text)
        return factor * float(text.replace(either[1], "." if either[1] == decimal else ""))
    if PLAIN.fullmatch(text):
        return factor * float(text.replace(",", "."))
    if grouped := GROUPED.fullmatch(text):
        whole = grouped["whole"].replace(grouped["group"], "")
        return factor * float(f"{whole}.{grouped['fraction'] or 0}")
    return None


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some cell uses in a way that can only be a decimal mark."""
    marks = set()
    # Cells that differ only in their digits say the same, unless they start with a zero.
    for cell in set("\0".join(cells).translate(ONES).split("\0")):
        text = _bare((split_unit(cell) or [cell])[0])[0]
        if EITHER.fullmatch(text):
            continue
        if PLAIN.fullmatch(text):
            marks |= set(text) & {".", ","}
        elif (grouped := GROUPED.fullmatch(text)) and grouped["mark"]:
            marks.add(grouped["mark"])
    return marks
