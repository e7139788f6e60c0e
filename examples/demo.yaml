# Teaches SmolLM2 eight facts about a ferry that does not exist. The rows in ferry.jsonl are model-written.
output: runs/demo
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/ferry.jsonl
  val_size: 4
lora:
  rank: 16
optimizer:
  lr: 1.5e-3
schedule:
  warmup_steps: 2
train:
  batch_size: 4
  epochs: 6
  eval_every: 22
