# A mediocre controller's log, and a simulator to improve on it. Budgets are small, for a first run.
name: pendulum
env: Pendulum-v1
data:
  path: ../rlpipe/sample/pendulum.hdf5  # made by record_pendulum.py
network: {hidden: [64, 64]}
pretrain: {algorithm: iql, steps: 4000}
finetune: {algorithm: sac, frames: 6000}
gate: {min_return: -300}
