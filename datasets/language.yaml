# A small model learns to name the largest of four digits, from a log that largest.py made.
# It needs the `llm` extra, and downloads the model.
name: largest
kind: language
env: {reward: "largest:reward", max_new_tokens: 2}
data: {path: language.jsonl}
network: {model: distilbert/distilgpt2, lora: {rank: 8}}
pretrain: {steps: 30, learning_rate: 0.001, eval_interval: 10}
finetune: {frames: 1600, batch_size: 32, group_size: 4, micro_batch: 32, learning_rate: 0.0005, eval_interval: 400}
validation: {holdout: 0.25, episodes: 200}
gate: {min_return: 0.5}
