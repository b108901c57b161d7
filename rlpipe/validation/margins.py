"""How much more gain and dead time a policy bears, and whether that is enough."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Literal

from rlpipe.config.validation import Margins
from rlpipe.store.registry_records import Check
from rlpipe.validation.evidence import Sample

Kind = Literal["gain", "delay"]
KINDS: dict[Kind, str] = {"gain": "gain", "delay": "dead time"}
_BEHIND = 0.05
"""The share by which a cost must exceed the baseline's."""


def _first_failure(own: Sample, baseline: Sample | None, kind: Kind) -> tuple[float, str | None]:
    """The last factor before it, and what happens there."""
    borne = 1.0
    for plant, other in zip_longest(own.changed, baseline.changed if baseline else ()):
        if (factor := getattr(plant, kind)) < plant.gain * plant.delay:
            continue
        if plant.oscillates:
            return borne, f"oscillates at {factor:g} times the {KINDS[kind]}"
        if other and factor > 1 and (plant.cost or 0) > (1 + _BEHIND) * (other.cost or 0):
            return borne, f"falls behind the baseline at {factor:g} times the {KINDS[kind]}"
        borne = factor
    return borne, None


def measured(own: Sample, baseline: Sample | None) -> Margins | None:
    """The greatest factors that were tried and borne, with every smaller one."""
    if not own.changed:
        return None
    return Margins(**{kind: _first_failure(own, baseline, kind)[0] for kind in KINDS})


def checks(own: Sample, baseline: Sample | None, wanted: Margins) -> Iterator[Check]:
    """No more is asked than the baseline itself bears."""
    for kind, noun in KINDS.items() if own.changed else ():
        (borne, failure), asked = _first_failure(own, baseline, kind), getattr(wanted, kind)
        finding = f"it bears {borne:g} times the {noun}"
        if borne < asked and baseline and baseline.changed:
            asked = min(asked, theirs := _first_failure(baseline, None, kind)[0])
            finding += f", and the baseline {theirs:g} times"
        if borne < asked:
            finding = f"it {failure}, where gate.margins asks for {getattr(wanted, kind):g}"
        yield Check(name=f"margins.{kind}", passed=borne >= asked, finding=finding)
