# From a building's trend export to a policy for its coil valves and outside-air damper.
# The export has a timestamp and a column for each sensor and command: no episodes, no reward and
# no simulator. Put yours beside this file, and change the names to its own.
# `rlpipe inspect air_handler.yaml` shows how it is read.
name: air-handler
data:
  path: AHU7.csv  # or a folder or glob of exports, which may overlap
  columns:
    time: timestamp
    observation:
      - Eff SAT Sp (°F)
      - "[MRS]AT (°F)"  # mixed, return and supply air; `inspect` found the outside sensor stuck
      - SA Static Press*
      - SF Spd Cmd (%)
      - Occupancy
    action: [Clg Vlv Cmd (%), OA Damper Cmd (%), Prht Vlv Cmd (%)]
    exogenous: [Eff SAT Sp (°F), RAT (°F), SA Static Press*, SF Spd Cmd (%), Occupancy]
  action_bounds: [0, 100]
  # Hold the supply air at its setpoint while the fan runs, and spend little on the coils.
  reward: >-
    -(`SF Spd Cmd (%)` > 0) * abs(next(`SAT (°F)`) - `Eff SAT Sp (°F)`)
    - 0.01 * (`Clg Vlv Cmd (%)` + `Prht Vlv Cmd (%)`)
  grid: 15min
  hold: [Occupancy]   # logged only when it changes
  episode_length: 96  # a day; a gap in the record ends an episode too
  bad_rows: drop_rows # a sensor that misses a reading cuts the episode there
