# GRPO on a laptop's CPU. The rows are made from one pattern: two people's baskets, and a question about one number.
output: runs/grpo
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/baskets.jsonl
  val_size: 100
lora:
  rank: 16
optimizer:
  lr: 3.0e-4
schedule:
  shape: constant
train:
  method: grpo
  batch_size: 6
  steps: 30
  eval_every: 10
grpo:
  rewards: [final_number]
  samples: 8
  max_tokens: 16
