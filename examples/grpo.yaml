# GRPO on a laptop's CPU. The rows are made from one pattern: two people's baskets, and a question about one number.
output: runs/grpo
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/baskets.jsonl
  system: Be brief.
  val_size: 100
lora:
  adapter: runs/warm-up
optimizer:
  lr: 3.0e-4
schedule:
  shape: constant
train:
  method: grpo
  batch_size: 12
  steps: 50
  eval_every: 10
grpo:
  rewards: [exact_match]
  samples: 8
  max_tokens: 4
