"""A simulated office on a tariff, and its log: python datasets/building.py [FILE]

A row is 15 minutes, and the action is the thermostat's setpoint. Power costs four times as much
on weekday afternoons, and the walls can store cold. A fixed schedule wrote the log, and people
sometimes turned the dial.
"""

import sys
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd

DAY, AHEAD = 96, 24
START, PERIOD = datetime(2025, 6, 2, tzinfo=UTC), timedelta(minutes=15)
LOWEST, HIGHEST = 20.0, 28.0
Tags = dict[str, float]
Controller = Callable[[Tags, Mapping[str, list[float]], datetime], float]
"""From the readings, the coming prices and occupancy, and the time, to the setpoint."""


def outside(steps: int, random: np.random.Generator) -> pd.DataFrame:
    """Everything that no setpoint moves. The last four columns look ahead."""
    step = np.arange(steps + AHEAD + 1)
    hour, day = step % DAY / 4, step // DAY
    days, weekday, warmth = day[-1] + 2, day % 7 < 5, [0.0]
    while len(warmth) < days:
        warmth.append(0.7 * warmth[-1] + random.normal(0, 1.8))
    outdoor = 27 + np.interp(step / DAY, range(days), warmth) + 5 * np.sin((hour - 9) * np.pi / 12)
    clear, peak = random.uniform(0.4, 1, days)[day], 0.35 * random.lognormal(0, 0.25, days)[day]
    table = pd.DataFrame({"hour": hour, "weekday": 1.0 * weekday, "outdoor": outdoor})
    table["sun"] = 800 * clear * np.sin((hour - 6) * np.pi / 14).clip(0)
    table["price"] = np.where(weekday & (hour >= 14) & (hour < 19), peak, 0.08).round(3)
    table["occupied"] = 1.0 * (weekday & (hour >= 8) & (hour < 18))
    return table.assign(
        price_2h=table.price.shift(-8),
        price_4h=table.price.shift(-16),
        occupied_1h=table.occupied.shift(-4),
        outdoor_4h=(table.outdoor + random.normal(0, 1, days)[day]).shift(-16),
    )


def schedule(tags: Tags, *_: object) -> float:
    return 23.5 if tags["weekday"] and 7 <= tags["hour"] < 18 else HIGHEST


def precool(tags: Tags, *_: object) -> float:
    """The best rule that a search on the true building found."""
    if not tags["weekday"] or tags["hour"] >= 18:
        return HIGHEST
    return LOWEST if tags["hour"] < 7.5 else 21.2 if tags["hour"] < 14 else 23.9


def operate(controller: Controller, days: int, seed: int, by_hand: bool = False) -> pd.DataFrame:
    """Each step's readings, setpoint and true cost."""
    random = np.random.default_rng(seed)
    given, people = outside(days * DAY, random), random.uniform(0.7, 1.3, days)
    known = {name: given[name].tolist() for name in ("price", "occupied")}
    air = walls = 26.0
    power, setpoint, turned, turned_until, rows = 0.0, HIGHEST, 0.0, 0, []
    for step, now in enumerate(given[: days * DAY].to_dict("records")):
        tags = now | {"zone_temp": air + random.normal(0, 0.05), "power": power}
        ahead = {name: values[step + 1 : step + 1 + AHEAD] for name, values in known.items()}
        setpoint = controller(tags | {"zone_sp": setpoint}, ahead, time := START + step * PERIOD)
        if by_hand and step >= turned_until and now["occupied"] and random.random() < 0.01:
            turned, turned_until = random.choice([-2, -1, -1, 1]), step + 8
        setpoint = min(max(setpoint + turned * (step < turned_until), LOWEST), HIGHEST)
        power, hours = 0.0, 0.25 / 3
        for _ in range(3):  # In kW. The air holds 2 kWh for each kelvin, and the walls 25.
            gains = 1 + 0.002 * now["sun"] + 5 * now["occupied"] * people[step // DAY]
            heat = gains + 0.4 * (now["outdoor"] - air) + 4 * (walls - air)
            cooling = min(max(heat + (air - setpoint) / hours, 0), 30)
            into_walls = 4 * (air - walls) + 0.1 * (now["outdoor"] - walls) + 0.004 * now["sun"]
            walls, air = walls + hours * into_walls / 25, air + hours * (heat - cooling) / 2
            power += cooling / (4.2 - 0.1 * (now["outdoor"] - 20)) / 3
        discomfort = 0.3 * now["occupied"] * (max(air - 24, 0) + max(21 - air, 0))
        cost = 0.25 * now["price"] * power + discomfort
        rows.append({"time": time, **tags, "zone_sp": setpoint, "cost": cost})
    return pd.DataFrame(rows)


def write_log(file: Path, seed: int = 0, days: int = 91) -> Path:
    log = operate(schedule, days, seed, by_hand=True).drop(columns="cost")
    log.assign(time=log.time.dt.tz_localize(None)).to_csv(file, index=False, float_format="%.3f")
    return file


if __name__ == "__main__":
    print(write_log(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_suffix(".csv")))
