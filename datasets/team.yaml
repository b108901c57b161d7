# Three agents learn to cover three landmarks, from a log that record_team.py made.
# It needs the `marl` extra.
name: spread
kind: team
gamma: 0.9
env: mpe2.simple_spread_v4:parallel_env
data: {path: team.parquet}
network: {hidden: [64, 64], mixer: qmix}
pretrain: {steps: 2000, penalty: 5, batch_size: 128, learning_rate: 0.003, eval_interval: 500}
finetune: {frames: 8000, penalty: 5, batch_size: 128, updates_per_frame: 0.25}
gate: {min_return: -15}
