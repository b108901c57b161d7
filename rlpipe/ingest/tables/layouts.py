"""The layouts of a table whose rows are no steps. Each is a way to arrive at (time, tag, value)."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

from rlpipe.config.data import DataSettings
from rlpipe.errors import InputError
from rlpipe.formulas.columns import Path, label, matching, named, plain, unknown_column
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.names import READING_NAMES, tag_among, tags_named
from rlpipe.ingest.tables.columns import FirstCells
from rlpipe.ingest.tables.evidence import holds_words, numbers_in
from rlpipe.ingest.tables.quality import is_quality
from rlpipe.ingest.tables.roles import stem_of, usual_columns
from rlpipe.ingest.tables.spelling import is_date

TIME_WORDS = re.compile(
    r"(^|_)(x_value|(date_?)?time(_?stamp)?|date|zeit(stempel)?|datum|ts?|utc)(?=_|$)"
)
VALUE_WORDS = re.compile(r"(^|_)(value(_?y)?|val|wert)(?=_|$)")
UNNAMED = re.compile(r"((column|unnamed)_)?\d*")
TYPES = "float|double|dbl|real|int|integer|long|bool|boolean|numeric|num|number|string|str|text"
TYPED_VALUE = re.compile(rf"({TYPES})_?(value|val|v)|(value|val|v)_?({TYPES})")


@dataclass
class Channel:
    """Where a table has a reading on each row."""

    time: list[Path]
    values: list[Path]
    """The first of them that is filled holds it."""
    name: str = ""
    tag: list[Path] = field(default_factory=list)
    """Columns that hold the tag. A `name` follows theirs, after a dot."""


def long_channels(sample: FirstCells, data: DataSettings) -> list[Channel]:
    """A column names each row's tag. Further columns of the row may hold readings too."""
    paths, mapped = list(sample), data.columns
    found: dict[str, list[Path]] = {}
    if mapped.tag and not any(named(name, paths) for name in mapped.tag):
        wide = any(named(name, paths) for name in mapped.action or ())
        if mapped.value and not wide and len(paths) > 2 and len(named(mapped.value[0], paths)):
            raise InputError(f"data.columns.tag: {unknown_column(mapped.tag[0], paths)}")
        return []  # The folder may hold tables of other layouts too.
    for role in ("tag", "value", "time"):
        free = [path for path in paths if not any(path in each for each in found.values())]
        if (given := getattr(mapped, role)) is None:
            found[role] = _usual(role, free, sample)
        elif unknown := [name for name in given if not named(name, paths)]:
            if mapped.tag:
                raise InputError(f"data.columns.{role}: {unknown_column(unknown[0], paths)}")
            return []
        else:
            found[role] = [path for name in given for path in named(name, paths)]
    tag, values, time = found.values()
    further = [path for path in paths if path not in (*tag, *time)]
    channels = [Channel(time, values, tag=tag)] if values else []
    channels += [each for path in further for each in _further(path, tag, time, data)]
    found["value"] = [path for channel in channels for path in channel.values]
    if not (lacking := [role for role, columns in found.items() if not columns]):
        return channels
    if mapped.tag:
        raise InputError(
            f"a table with one reading on each row needs a {lacking[0]} column. Name it in "
            f"data.columns.{lacking[0]}."
        )
    return []


def _further(path: Path, tag: list[Path], time: list[Path], data: DataSettings) -> list[Channel]:
    """The settings call such a column `TAG.COLUMN`, or just `COLUMN` if only one tag fills it."""
    names = tags_named(data)
    for name in dict.fromkeys([label(path), path[-1]]):
        if any(each.casefold().endswith(f".{name.casefold()}") for each in names):
            return [Channel(time, [path], name, tag)]
        if any(named(each, [name]) for each in tags_named(data, keep=False)) and data.columns.tag:
            return [Channel(time, [path], name)]
    return []


def _usual(role: str, paths: list[Path], sample: FirstCells) -> list[Path]:
    if role == "time":
        found = usual_columns("time", paths, sample, []) or usual_columns("step", paths, sample, [])
        found = found or next((g for g in _time_columns(sample) if set(g) <= set(paths)), [])
        # Readings may come newest first, or tag by tag, so their times need not rise.
        return found or [path for path in paths if label(path).casefold() == "ts"]
    stems = {stem_of(label(path)): path for path in reversed(paths)}
    typed = [path for path in paths if role == "value" and TYPED_VALUE.fullmatch(plain(path[-1]))]
    return [stems[name] for name in READING_NAMES[role].split() if name in stems][:1] or typed


def _time_columns(sample: FirstCells) -> list[list[Path]]:
    """Each is one column, or a date and the time of day beside it."""
    groups: list[list[Path]] = []
    for before, path in pairwise([(), *sample]):
        if is_date(first := sample.first(path)):
            if groups and groups[-1] == [before] and ":" in first and _kind(before, sample) == "d":
                groups[-1].append(path)
            else:
                groups.append([path])
        elif TIME_WORDS.search(stem_of(label(path))):
            numbers = numbers_in(sample[path])
            groups += [[path]] * (len(set(numbers)) > 1 and numbers == sorted(numbers))
    return groups


def _kind(path: Path, sample: FirstCells) -> str:
    """`d` if the column has dates, and `c` if it has times of day."""
    text = sample.first(path)
    date = is_date(text) and re.sub(r"\d+:[\d:.,]*( ?[AP]M)?", "", text).strip()
    return "d" * bool(date) + "c" * (":" in text)


def _rises(path: Path, sample: FirstCells) -> bool:
    """A clock does on every row, and a counter of running time only on some."""
    return len(set(sample[path])) == len(sample[path])


def _without(words: re.Pattern[str], path: Path) -> str:
    return words.sub("", stem_of(label(path))).strip("_")


def _alike(time: Path, value: Path) -> bool:
    """The names differ only in their last words, as `valve X` and `valve Y` do."""
    first, second = (stem_of(label(path)).rpartition("_")[0] for path in (time, value))
    return first == second != ""


def own_time_channels(sample: FirstCells, data: DataSettings) -> list[Channel]:
    """Tags have time columns of their own: named after them, or all alike and before them."""
    if len(groups := _time_columns(sample)) < 2:
        return []
    times = {path for group in groups for path in group}
    paths = list(sample)
    owners = {_without(VALUE_WORDS, path): path for path in paths if path not in times}
    own: dict[Path, Channel] = {}
    shared: dict[Path, list[Path]] = {}
    # Beside `Pen A Time`, `Pen B Time` is that of the columns after it, whatever they are called.
    parallel = _kind(groups[0][0], sample) and _without(TIME_WORDS, groups[0][-1])
    for group in groups:
        rest, place = _without(TIME_WORDS, group[-1]), paths.index(group[-1])
        after = paths[min(place + 1, len(paths) - 1)]
        if _kind(group[0], sample) != _kind(groups[0][0], sample):
            continue
        twin = group is not groups[0] and paths[paths.index(group[0]) - 1] in times
        if UNNAMED.fullmatch(rest) or group is groups[0]:
            shared |= {} if twin else {group[0]: group}
        if UNNAMED.fullmatch(rest):
            continue
        if rest in owners and (_kind(group[0], sample) or _rises(group[0], sample)):
            own[owners[rest]] = Channel(group, [owners[rest]])
        elif after not in times and _kind(group[0], sample) and _alike(group[-1], after):
            own[after] = Channel(group, [after])
        elif after not in times and UNNAMED.fullmatch(stem_of(label(after))):
            own[after] = Channel(group, [after], label(group[-1]))
        elif parallel and TIME_WORDS.search(stem_of(label(group[-1]))) and not twin:
            shared[group[0]] = group
    channels, time = [], groups[0]
    for path in reversed(paths) if paths[-1] in shared and paths[0] not in times else paths:
        time = shared.get(path, time)
        if path not in times and not is_quality(label(path)):
            channel = own.get(path) or Channel(time, [path])
            short = re.sub(r"(?i)[\s._-]+value\s?y?$", "", name := channel.name or label(path))
            channel.name = tag_among([name, short], data) or name
            channels.append(channel)
    wanted = [each for each in channels if tag_among([each.name], data)]
    return channels if any(each.time != groups[0] for each in wanted) else []


def partial_channels(sample: FirstCells, writer: DecodedFileWriter) -> list[Channel]:
    """Other files have the other tags. A lone one may be named only by the file or its title."""
    data, paths = writer.settings, list(sample)
    given = [named(name, paths) for name in data.columns.time or []]
    time = [p for each in given for p in each] if given and all(given) else []
    if not (time := time or _usual("time", paths, sample)):
        return []
    others = [p for p in paths if p not in time and not is_quality(label(p))]
    lone = [p for name in data.columns.value or [] for p in matching(name, others)]
    lone = lone or _usual("value", others, sample)
    numeric = [p for p in others if sample[p] and not holds_words(sample[p])]
    numeric = [
        p for p in numeric if stem_of(label(p)) not in ("index", "id", "unnamed_0", "column_1")
    ]
    wanted = [p for p in others if tag_among([label(p)], data)]
    if len(wanted) < 2 and len(values := wanted or lone[:1] or numeric or others) == 1:
        name = _lone_tag(label(values[0]), writer)
        rest = [Channel(time, [p], label(p)) for p in others if p not in (*values, *lone)]
        return [Channel(time, values if wanted else lone or values, name), *rest]
    return [Channel(time, [path], label(path)) for path in others] if wanted else []


def _lone_tag(column: str, writer: DecodedFileWriter) -> str:
    """A title such as `history:Station/AHU1_SAT` gives its whole path, and its last part."""
    ids = [re.sub(r"^\w[\w ]*[:=]\s*", "", cell.strip()) for cell in writer.title if cell.strip()]
    parts = {re.split(r"[/\\]", each)[-1]: each for each in ids}
    found = tag_among([column, *ids, *parts, *writer.names], writer.settings)
    if found and parts.get(found, found) != found:
        writer.header.tag_paths[found] = parts[found]
    rest = _without(VALUE_WORDS, (column,))
    telling = not (UNNAMED.fullmatch(rest) or rest in ("present", "current", "state", "reading"))
    return found or (column if telling else [*writer.names, column][0])
