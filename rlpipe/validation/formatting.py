"""Numbers as they stand in verdicts and reports."""

import math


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
