"""The usual names of each role, for arrays and for a table's columns alike."""

# Within a role, an earlier name wins.
USUAL = {
    "observation": "observations observation obs states state state_features state_feature s",
    "next_observation": (
        "next_observations next_observation next_obs new_obs obs_next observation_next next_states "
        "next_state new_state state_next next_state_features next_state_feature next_s"
    ),
    "action": "actions action acts act a",
    "reward": "rewards reward rews rew next_reward r",
    "terminated": "terminated terminateds terminations termination terminals terminal is_terminal",
    "truncated": "truncated truncateds truncations truncation timeouts timeout",
    "done": "done dones is_done episode_end episode_ends episode_done",
    "episode": (
        "episode_id episode episodes episode_ids eps_id ep_id ep mdp_id episode_index episode_idx "
        "episode_number traj_id traj_ids trajectory_id trajectory run_id"
    ),
    "agent": "agent agent_id agent_name agent_index",
    "step": (
        "step steps timestep time_step step_id step_index step_idx step_number sequence_number "
        "transition_number frame_index iteration t"
    ),
    "time": "timestamp time_stamp datetime date_time time date",
    "action_mask": "action_mask action_masks possible_actions_mask legal_actions_mask",
    "next_action_mask": "next_action_mask next_action_masks possible_next_actions_mask",
}
READING_NAMES = {
    "tag": (
        "tag tag_name tagname tag_id tagid tag_path tagpath point point_name point_id signal "
        "signal_name sensor sensor_name sensor_id variable variable_name var_name channel metric "
        "parameter item item_id node_id entity_id field measurement series name key"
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


def usual(role: str) -> list[str]:
    return USUAL[role].split()
