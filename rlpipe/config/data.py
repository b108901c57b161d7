"""The `data` section."""

import difflib
import math
import re
import zoneinfo
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from rlpipe.config.base import NonNegative, Number, Positive, PositiveCount, Settings

SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "min": 60, "h": 3600, "d": 86400}


def _in_seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", value.lower())
    if not match or (match[2] and match[2] not in SECONDS):
        raise ValueError("should be a number, or a duration such as 500ms, 30s, 15min, 2h or 1d")
    return float(match[1]) * SECONDS.get(match[2], 1)


def _as_names(value: Any) -> Any:
    # YAML reads a column called 0 as a number.
    names = value if isinstance(value, list | tuple) else [value]
    return [str(name) if type(name) is int else name for name in names]


def _as_cells(value: Any) -> Any:
    # YAML reads NULL as nothing, and Off as false.
    spellings = {None: ["null"], False: ["false", "no", "off"], True: ["true", "yes", "on"]}
    cells = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [
        each
        for cell in cells
        for each in (spellings[cell] if cell is None or isinstance(cell, bool) else [cell])
    ]


def _known_zone(name: str) -> str:
    try:
        zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        close = difflib.get_close_matches(name, zoneinfo.available_timezones(), 1, 0.5)
        example = close[0] if close else "Europe/Berlin"
        raise ValueError(f"should be the name of a time zone, such as {example}") from None
    return name


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError("should be an encoding, such as cp1251, shift_jis or gb18030") from None
    return name


Duration = Annotated[Positive, BeforeValidator(_in_seconds)]
Names = Annotated[list[str], BeforeValidator(_as_names)]
Bound = Number | list[Number]


def _seconds(text: str) -> float:
    seconds: float = TypeAdapter(Duration).validate_python(text)
    return seconds


def _duration(text: str) -> str:
    _seconds(text)
    return text


DurationText = Annotated[str, AfterValidator(_duration)]
"""For a setting in which a plain number counts steps."""


def steps_of(length: int | str, period: float | None, slack: float = 1e-6) -> int | None:
    """A duration is rounded up to whole periods. None where it needs a period, and has none."""
    if not isinstance(length, str):
        return length
    return math.ceil(_seconds(length) / period - slack) if period else None


class ColumnSettings(Settings):
    """Which columns of a table play which role, by names or globs. `[]` turns a role off."""

    observation: Names | None = None
    """What the controller saw."""
    action: Names | None = None
    """What it then did."""
    exogenous: Names | None = None
    """Observations that no action moves, such as setpoints and loads: names, globs or positions."""
    setpoints: dict[str, str | Number] | None = None
    """Each reading's setpoint, a column or a number. Found from the reward and names by default."""
    reward: Names | None = None
    """The reward for this row's action."""
    next_observation: Names | None = None
    """What it saw next. Without it, the episode's next row is used."""
    terminated: Names | None = None
    """A flag on a step that led to a true end."""
    truncated: Names | None = None
    """A flag on a step after which the episode was cut off."""
    done: Names | None = None
    """A flag on an episode's last step, whatever ended it."""
    episode: Names | None = None
    """One or more columns that together name an episode."""
    step: Names | None = None
    """A counter that orders an episode's rows."""
    time: Names | None = None
    """A date and time, or a number, that orders the rows. It may be a date and a time column."""
    tag: Names | None = None
    """In a table with one reading on each row, what was read. The other roles then name tags."""
    value: Names | None = None
    """In such a table, the reading itself. Of several columns, the first that is filled."""
    quality: Names | None = None
    """Columns that say whether readings are good. A reading that they call bad is lost."""
    action_mask: Names | None = None
    """A flag for each discrete action, set where it was allowed."""
    next_action_mask: Names | None = None
    """The same for the next observation. Without it, the episode's next row is used."""


class WindowSettings(Settings):
    """The recent part of the logs to train on."""

    days: Positive | None = None
    """Keep this many days back from the newest data, by the time column, else by file date."""
    episodes: PositiveCount | None = None
    """Keep the last episodes, with files in the order of their names."""


class FileSettings(Settings):
    """Which logs to read, whatever they hold."""

    path: str | Annotated[list[str], Field(min_length=1)]
    """A file, folder, glob, URL or Minari id, or a list of them."""
    window: WindowSettings = WindowSettings()
    settle_seconds: NonNegative = 2.0
    """Retraining watches a new file this long, and leaves it for later if it still changes."""
    max_gigabytes: Positive = 32.0
    """Refuse logs that take more than this once decoded."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """That of text files, such as `cp1251`, if it is not UTF-8, -16, -32 or Windows-1252."""

    @property
    def locations(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path

    def for_identity(self) -> dict[str, Any]:
        """The settings that decide the dataset. Defaults are left out, so new ones are free."""
        ignored = {"path", "settle_seconds", "max_gigabytes"}
        settings = self.model_dump(mode="json", exclude=ignored, exclude_defaults=True)
        columns = settings.pop("columns", {})
        for role in ("exogenous", "setpoints"):  # They are for the simulator, and change no row.
            columns.pop(role, None)
        return settings | ({"columns": columns} if columns else {})


class DataSettings(FileSettings):
    """The logs to learn from."""

    columns: ColumnSettings = ColumnSettings()
    reward: str | None = None
    """Arithmetic over a table's columns that gives the reward: `-abs(next(temp) - target)`."""
    terminal: str | None = None
    """A condition over a table's columns for a true end. The episode's later rows are dropped."""
    keep: str | None = None
    """A condition for a table's rows, such as `mode == 'AUTO'`. Other rows cut the episode."""
    known_ahead: dict[str, PositiveCount | DurationText] = {}
    """Loads and setpoints whose coming values the policy sees: for steps, or as `{price: 6h}`."""
    clock: Literal["auto"] | bool = "auto"
    """Whether the policy sees the time of day and the weekend. `auto` goes by a plant's log."""
    missing_values: Annotated[list[Number | str], BeforeValidator(_as_cells)] = []
    """Numbers and texts that stand for a lost reading. Their rows cut the episode."""
    sentinels: Literal["drop", "keep"] = "drop"
    """Whether values such as -9999 and 32767, far from a column's others, are lost readings too."""
    action_kind: Literal["continuous", "discrete"] | None = None
    """What the actions are, where no environment says so."""
    action_bounds: tuple[Bound, Bound] | None = None
    """`[low, high]`, each one number or one for every action. The environment's bounds win."""
    normalized_actions: bool | None = None
    """Whether the log holds actions scaled to [-1, 1], which are then mapped onto the bounds."""
    ends: Literal["auto", "logged", "short", "all", "never"] = "auto"
    """Which ends are terminal: as flagged, those short of the time limit, all, or none."""
    time_limit: PositiveCount | None = None
    """The step limit under which the log was recorded, if not the environment's."""
    bad_rows: Literal["error", "drop_rows", "drop_episodes"] = "error"
    """What to do about rows with missing, infinite or impossible values."""
    duplicates: Literal["keep", "drop"] = "drop"
    """What to do about an episode that an earlier file holds too."""
    grid: Duration | None = None
    """Put a table's rows on a time grid with this spacing, such as `15min`."""
    hold: Names = Field(default=[])
    """Columns that are logged only on change, so that an empty cell repeats the last value."""
    max_gap: Duration | None = None
    """Rows further apart than this belong to different episodes."""
    episode_length: PositiveCount | None = None
    """Split longer episodes into pieces of this many steps."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of text tables, where a file leaves it in doubt."""
    time_format: str | None = None
    """How dates are written, such as `%d/%m/%Y %H:%M`, where a file leaves it in doubt."""
    timezone: Annotated[str, AfterValidator(_known_zone)] | None = None
    """The zone of times that state none, such as `Europe/Berlin`. Without it they count as UTC."""
    sheet: Names | None = None
    """The sheets of a workbook to read. Without it, every visible sheet that holds a log."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.reward is not None and self.columns.reward:
            raise ValueError("give either `reward` or `columns.reward`")
        return self
