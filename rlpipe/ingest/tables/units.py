"""Numbers with their unit in the cell, as dashboards write them: `900 W`, and then `1.2 kW`."""

import re
import unicodedata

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


def split_unit(text: str) -> tuple[str, str, float] | None:
    """The number, the unit without its prefix, and what the prefix multiplies by."""
    if len(text) > 60 or not (found := WITH_UNIT.fullmatch(unicodedata.normalize("NFKC", text))):
        return None
    number, unit = found.groups()
    # Without a space, an unknown word after a number is more likely damage or a name.
    if unit in UNITS or unit[0] in "°%" or found.end(1) < found.start(2):
        return number, *UNITS.get(unit, (unit, 1.0))
    return None
