"""A tuned PID's gains, as a control system takes them."""

from typing import Literal

from pydantic import BaseModel

from rlpipe.policy.header import Header
from rlpipe.spaces.specs import reading_names


class Parallel(BaseModel):
    """`kp * e + ki * ∫e dt - kd * dy/dt`, with `y` the reading and `e` the setpoint less `y`."""

    kp: float
    ki: float
    kd: float


class Ideal(BaseModel):
    """The same as `gain * (e + ∫e dt / integral_time - derivative_time * dy/dt)`."""

    gain: float
    integral_time: float
    derivative_time: float


class PidLoop(BaseModel):
    action: str
    reading: str
    setpoint: str | float
    acting: Literal["reverse", "direct"]
    """A direct one raises its action as the reading rises, and its gains are negative."""
    time_unit: Literal["seconds", "steps"]
    parallel: Parallel
    ideal: Ideal
    feed_forward: dict[str, float]
    """By how much the action moves for one unit of each load."""


def loops_of(header: Header) -> list[PidLoop]:
    history, names, action = header.history, reading_names(header.spaces.observation), header.action
    period, found = header.spaces.action.period, []
    for loop in history.loops if history else ():
        assert history is not None
        pair, step = history.pairs[loop.pair], period or 1
        kp, ki, kd = loop.kp, loop.ki / step, loop.kd * step + 0.0
        found.append(
            PidLoop(
                action=action.labels[loop.action],
                reading=names[pair.reading],
                setpoint=pair.level if pair.setpoint is None else names[pair.setpoint],
                acting="reverse" if kp > 0 else "direct",
                time_unit="seconds" if period else "steps",
                parallel=Parallel(kp=kp, ki=ki, kd=kd),
                ideal=Ideal(gain=kp, integral_time=kp / ki, derivative_time=abs(kd / kp)),
                feed_forward={names[load]: gain for load, gain in loop.feed_forward.items()},
            )
        )
    return found
