"""Which columns of a table play which role."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from rlpipe.config.data import ColumnSettings
from rlpipe.errors import InputError, NotALogError
from rlpipe.formulas.columns import (
    Path,
    globbed,
    in_order,
    label,
    matching,
    named,
    plain,
    unknown_column,
)
from rlpipe.ingest.names import USUAL, usual
from rlpipe.ingest.tables.evidence import (
    contradicts,
    counts_steps,
    ends_marked,
    holds_dates,
    holds_words,
)
from rlpipe.text import some

Values = Mapping[Path, list[str]]
"""Some cells of each column, as text."""

VECTOR_ROLES = ("next_action_mask", "action_mask", "next_observation", "observation", "action")
SEVERAL_COLUMNS = (*VECTOR_ROLES, "episode", "time")
# What learners log about an action, which is no part of it.
ABOUT_ACTIONS = re.compile(r"_(prob|log_?p|logit|dist|mask|noise|name|type|space|next|prev)")
ABOUT_ENDS = re.compile(r"(^|_)(done|terminal|terminated?|finished|ended|episode_end)(_|$)")
FLAG_ROLES = ("terminated", "truncated", "done")
UNIT = re.compile(r"\s*[(\[][^\d()\[\]][^()\[\]]*[)\]]$")


@lru_cache(maxsize=1 << 18)
def stem_of(name: str) -> str:
    return plain(UNIT.sub("", name))


@dataclass
class ColumnRoles:
    columns: dict[str, list[Path]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def taken(self) -> set[Path]:
        return {path for paths in self.columns.values() for path in paths}


def find_roles(
    paths: list[Path], mapped: ColumnSettings, computed_reward: bool, sample: Values | None = None
) -> ColumnRoles:
    roles, sample = ColumnRoles(), sample or {}
    given: dict[str, list[str]] = mapped.model_dump(
        exclude_none=True, exclude={"exogenous", "setpoints", "tag", "value", "quality"}
    )
    exact = {path for names in given.values() for name in names for path in named(name, paths)}
    for role, patterns in given.items():
        found = _mapped(role, patterns, paths, exact, given)
        if role in VECTOR_ROLES:  # TI* is not meant to match the timestamp.
            found = [p for p in found if p in exact or not holds_dates(sample.get(p, []))] or found
        roles.columns[role] = found
    if computed_reward:
        roles.columns["reward"] = []
    # Single columns first, and `next_obs` before `obs`, so that no family swallows them.
    known = [role for role in USUAL if role in type(mapped).model_fields]
    for role in (*(role for role in known if role not in VECTOR_ROLES), *VECTOR_ROLES):
        if role not in roles.columns:
            taken = roles.taken
            free = [path for path in paths if path not in taken]
            roles.columns[role] = usual_columns(role, free, sample, roles.warnings)
    _check_order_columns(roles, given, paths, sample)
    if not any(role in given or roles.columns[role] for role in FLAG_ROLES):
        _find_end_flag(roles, paths, sample)
    if "next_observation" not in given:
        _pair_next_observation(roles, paths, observation_mapped="observation" in given)
    elif not any(named(name, paths) for name in given["next_observation"]):
        roles.columns["next_observation"] = (
            _counterparts(roles.columns["observation"], roles.columns["next_observation"])
            or roles.columns["next_observation"]
        )
    roles.columns = {role: roles.columns[role] for role in known if roles.columns[role]}
    if "agent" in roles.columns and "episode" in roles.columns:
        roles.columns["episode"] += roles.columns["agent"]  # Each agent's rows are read apart.
    elif "episode" not in given and "episode" in roles.columns and ("agent_index",) in paths:
        roles.columns["episode"].append(("agent_index",))
    if missing := [role for role in ("observation", "action") if role not in roles.columns]:
        raise (NotALogError if len(missing) == 2 else InputError)(
            f"no column has a usual name for the {' or the '.join(missing)}. Map them, as in "
            f"`data.columns: {{{missing[0]}: [name, other_*]}}`. The columns are "
            f"{some([label(path) for path in paths], 40)}."
        )
    return roles


def _mapped(
    role: str, patterns: list[str], paths: list[Path], exact: set[Path], given: dict[str, list[str]]
) -> list[Path]:
    found: list[Path] = []
    for pattern in patterns:
        matches = named(pattern, paths) or [p for p in matching(pattern, paths) if p not in exact]
        if not matches and not matching(pattern, paths):
            names = [name for names in given.values() for name in names]
            some_fit = exact or any(globbed(name, paths) for name in names)
            raise (InputError if some_fit else NotALogError)(
                f"data.columns.{role}: {unknown_column(pattern, paths)}"
            )
        found = list(dict.fromkeys(found + matches))
    if len(found) > 1 and role not in SEVERAL_COLUMNS:
        labels = some(list(map(label, found)))
        raise InputError(f"data.columns.{role} should be one column, but matches {labels}.")
    return found


def _check_order_columns(
    roles: ColumnRoles, given: dict[str, list[str]], paths: list[Path], sample: Values
) -> None:
    """A step must count, and dates are a time whatever their column is called."""
    columns = roles.columns
    if "time" not in given and not columns["time"] and not (columns["step"] and columns["episode"]):
        taken = roles.taken
        dated = [path for path in paths if path not in taken and holds_dates(sample.get(path, []))]
        marked = any(columns[role] for role in ("episode", "step", "next_observation"))
        clocks = [":" in sample[path][0] for path in dated]
        if clocks in ([True], [False, True]) and not marked:
            columns["time"] = dated
        elif dated and not marked:
            roles.warnings.append(
                f"{some(list(map(label, dated)), 3)} may be the time, but is not used, so gaps go "
                "unnoticed. data.columns.time decides."
            )
    for path in columns["step"] if "step" not in given else ():
        if not counts_steps(sample.get(path, []), bool(columns["episode"]), bool(columns["time"])):
            columns["step"] = []
            roles.warnings.append(_overruled("step", path))


def _find_end_flag(roles: ColumnRoles, paths: list[Path], sample: Values) -> None:
    """A flag that is set only on episodes' last rows marks their ends, whatever it is called."""
    ids, taken = sample.get(next(iter(roles.columns["episode"]), ()), []), roles.taken
    for path in (path for path in paths if ids and path not in taken):
        ends = ends_marked(sample.get(path, []), ids)
        if ends is not None and (ends > 1 or ABOUT_ENDS.search(plain(label(path)))):
            roles.columns["done"] = [path]
            text = f"{label(path)!r} is read as the flag for an episode's end."
            roles.warnings.append(f"{text} data.columns.done decides.")
            return


def _overruled(role: str, path: Path) -> str:
    return (
        f"the values of {label(path)!r} are not those of a {role} column, so it is not read as "
        f"one. data.columns.{role} decides."
    )


def _stem(path: Path) -> str:
    return stem_of(label(path) if path[0] == "next" else path[0])


def usual_columns(role: str, paths: list[Path], sample: Values, warnings: list[str]) -> list[Path]:
    starts = tuple(usual(role))
    stems = {p: stem for p in paths if (stem := _stem(p)).startswith(starts)}
    if not stems:
        return []
    for path, stem in list(stems.items()):
        if role not in VECTOR_ROLES and stem in starts and contradicts(role, sample.get(path, [])):
            del stems[path]
            warnings += [] if holds_dates(sample[path]) else [_overruled(role, path)]
    families = [found for name in starts if (found := _family(role, name, stems))]
    if role in ("observation", "action"):
        # If all hold text, they are left for the reader to refuse with that cause.
        numeric = [[p for p in each if not holds_words(sample.get(p, []))] for each in families]
        families = list(filter(None, numeric)) or families
    if not families:
        return []
    # A column with the very name beats columns that only start with another name.
    families.sort(key=lambda found: not _is_exact(role, stems[found[0]]))
    chosen = families[0]
    if role == "time" and stems[chosen[0]] == "time":
        return [path for path, stem in stems.items() if stem == "date"][:1] + chosen[:1]
    if role not in VECTOR_ROLES:
        chosen = chosen[:1]
    rivals = [label(found[0]) for found in families if not set(found) <= set(chosen)]
    if rivals and role != "time":
        warnings.append(
            f"the {role.replace('_', ' ')} is read from {some(list(map(label, chosen)), 3)}, "
            f"although {some(rivals)} could be meant. data.columns.{role} decides."
        )
    return chosen


def _is_exact(role: str, stem: str) -> bool:
    return re.sub(r"(_\d+)+$", "", stem) in usual(role)


def _family(role: str, name: str, stems: dict[Path, str]) -> list[Path]:
    if exact := [path for path, stem in stems.items() if stem == name]:
        return in_order(exact)
    if role not in VECTOR_ROLES:
        return []
    prefixed = [path for path, stem in stems.items() if stem.startswith(f"{name}_")]
    numbered = [path for path in prefixed if re.fullmatch(r"(_\d+)+", stems[path][len(name) :])]
    if len(name) == 1 or role.endswith("mask") or (numbered and role == "action"):
        return in_order(numbered)
    if role == "action":
        return [path for path in prefixed if not ABOUT_ACTIONS.search(stems[path])]
    if role == "observation":
        prefixed = [path for path in prefixed if not re.search("_(next|prev)$", stems[path])]
        prefixed = [path for path in prefixed if not re.match("state_(in|out)_", stems[path])]
    return in_order(prefixed)


def _pair_next_observation(roles: ColumnRoles, paths: list[Path], observation_mapped: bool) -> None:
    """Put the next observation's columns in the order of the observation's."""
    seen, guessed = roles.columns["observation"], roles.columns["next_observation"]
    marked = [path for path in paths if {"next", "new"} & set(plain(label(path)).split("_"))]
    if paired := _counterparts(seen, [path for path in marked if path not in set(seen)]):
        roles.columns["next_observation"] = paired
    elif observation_mapped and guessed:
        roles.columns["next_observation"] = []
        roles.warnings.append(
            f"{some(list(map(label, guessed)), 3)} do not match the observation's columns, and "
            "are not used. data.columns.next_observation can name them."
        )
    elif len(guessed) > 1:
        by_tail = {_tail(path, "next_observation"): path for path in guessed}
        tails = [_tail(path, "observation") for path in seen]
        if sorted(tails) == sorted(by_tail):
            roles.columns["next_observation"] = [by_tail[tail] for tail in tails]


def _tail(path: Path, role: str) -> str:
    names = "|".join(sorted(usual(role), key=len, reverse=True))
    return re.sub(f"^({names})_", "", plain(label(path)))


def _counterparts(seen: list[Path], candidates: list[Path]) -> list[Path]:
    by_name = {
        re.sub(r"(^|_)(next|new)(?=_|$)", "", plain(label(path)), count=1).strip("_"): path
        for path in candidates
    }
    paired = [by_name[name] for path in seen if (name := plain(label(path))) in by_name]
    return paired if len(paired) == len(seen) else []
