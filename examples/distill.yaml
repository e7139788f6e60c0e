# On-policy distillation on a laptop's CPU: the student answers, and learns what the teacher would have said at each token.
output: runs/distill
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/baskets.jsonl
  val_size: 48
lora:
  rank: 16
optimizer:
  lr: 5.0e-4
schedule:
  shape: constant
train:
  method: distill
  batch_size: 8
  steps: 30
  eval_every: 10
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  answers: sampled
  kl: reverse
  max_tokens: 24
