# A few supervised steps before examples/grpo.yaml. They teach the model to answer with a bare number.
output: runs/warm-up
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/baskets.jsonl
  columns: {completion: answer}
  system: Be brief.
  val_size: 100
lora:
  rank: 16
optimizer:
  lr: 5.0e-4
schedule:
  shape: constant
train:
  batch_size: 4
  steps: 4
