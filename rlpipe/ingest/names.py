"""The usual names of each role, for arrays and for a table's columns alike."""

import re
from collections.abc import Sequence
from pathlib import Path

from rlpipe.config.data import DataSettings
from rlpipe.formulas.columns import globbed, named
from rlpipe.formulas.expression import expressions_of

# Within a role, an earlier name wins.
USUAL = {
    "observation": "observations observation obs states state state_features state_feature s",
    "next_observation": (
        "next_observations next_observation next_obs new_obs obs_next observation_next next_states "
        "next_state new_state state_next next_state_features next_state_feature next_s"
    ),
    "action": "actions action acts act a",
    "reward": "next_reward rewards reward rews rew r",
    "terminated": (
        "next_terminated terminated terminateds terminations termination terminals terminal "
        "is_terminal is_terminated next_terminal terminal_state game_over"
    ),
    "truncated": (
        "next_truncated truncated truncateds truncations truncation timeouts timeout is_truncated"
    ),
    "done": (
        "next_done done dones is_done episode_end episode_ends episode_done end_of_episode "
        "episode_over is_last last_step is_last_step done_flag"
    ),
    "episode": (
        "episode_id episode episodes episode_ids eps_id ep_id ep mdp_id episode_index episode_idx "
        "episode_number traj_id traj_ids trajectory_id trajectory run_id"
    ),
    "agent": "agent agent_id agent_name agent_index",
    "step": (
        "step steps timestep time_step step_id step_index step_idx step_number sequence_number "
        "transition_number frame_index iteration t"
    ),
    "time": "timestamp time_stamp datetime date_time time date t_stamp x_value tout",
    "action_mask": "action_mask action_masks possible_actions_mask legal_actions_mask",
    "next_action_mask": "next_action_mask next_action_masks possible_next_actions_mask",
}
READING_NAMES = {
    "tag": (
        "tag tag_name tagname tag_id tagid tag_path tagpath point point_name point_id signal "
        "signal_name sensor sensor_name sensor_id variable variable_name var_name channel metric "
        "parameter item item_id node_id entity_id field measurement series name target key "
        "metric_name"
    ),
    "value": "value val reading tag_value var_value point_value measurement wert valeur state",
}
"""For a table with one reading on each row."""
FIELDS = {"action_mask": "mask", "next_action_mask": "next_mask"}
"""The roles whose field in a record has another name."""
TIME_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 0.001),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
"""The seconds in a unit that ends a time column's name, as in `Time (min)`."""
SUFFIXES = re.compile(
    r"(\.(csv|tsv|txt|dat|log|jsonl?|xlsx?|parquet|mat|gz|bz2|xz|zst|zip))+$", re.I
)
DATES = re.compile(
    r"(^|[ _.-]+)(19|20)\d\d[-_.]?\d\d([-_.]?\d\d([T _-]\d[\d_.-]*)?)?(?!\d)| \(\d+\)$"
)


def usual(role: str) -> list[str]:
    return USUAL[role].split()


def tags_named(data: DataSettings, keep: bool = True) -> list[str]:
    """The names and globs of the columns whose values the settings use."""
    columns = data.columns
    formulas = [each for name, each in expressions_of(data).items() if keep or name != "keep"]
    names = [*(columns.observation or ()), *(columns.action or ()), *(columns.reward or ())]
    return names + [variable.column for each in formulas for variable in each.variables]


def tag_among(candidates: Sequence[str], data: DataSettings) -> str | None:
    """The first that the settings name, or else that one of their globs matches."""
    patterns = tags_named(data)
    for matches in (named, globbed):
        for candidate in filter(None, candidates):
            if any(matches(pattern, [candidate]) for pattern in patterns):
                return candidate
    return None


def names_of_file(path: Path) -> list[str]:
    """What its tag may be called, if it holds one: by its name without a date, or its folder's."""
    name = SUFFIXES.sub("", path.name)
    return [DATES.sub("", name).strip(" _.-") or path.parent.name, name, path.parent.name]
