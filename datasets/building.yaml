# From 13 weeks of an office's fixed schedule to a policy that cools ahead of the dear hours.
# `python building.py` writes the log, and `rlpipe run building.yaml` does the rest.
name: building
data:
  path: building.csv
  timezone: UTC  # with it, the policy may see the time of day
  columns:
    observation: [zone_temp, power, outdoor, sun, price, occupied]
    action: [zone_sp]
    exogenous: [outdoor, sun, price, occupied]
  known_ahead: {price: 6h, occupied: 6h}
  action_bounds: [20, 28]
  reward: >-
    -0.25 * price * next(power)
    - 0.3 * occupied * (max(next(zone_temp) - 24, 0) + max(21 - next(zone_temp), 0))
