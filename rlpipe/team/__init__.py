"""Teams of cooperating agents with discrete actions: `kind: team`, with the `marl` extra."""
