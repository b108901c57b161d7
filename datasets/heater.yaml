# From a month of a PI loop's log to a better controller, with no simulator.
# `python heater.py` writes the log, and `rlpipe run heater.yaml` does the rest.
name: heater
data:
  path: heater.csv
  columns:
    observation: [temp, temp_sp, ambient]
    action: [power]
    exogenous: [temp_sp, ambient]  # no action moves these, so they are replayed from the log
  action_bounds: [0, 100]
  reward: -abs(next(temp) - temp_sp) - 0.1 * abs(power - prev(power))
limits:
  temp: {max: 85}
