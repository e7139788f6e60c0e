# Pre-trains a Llama of 0.8M parameters, one token per byte, on a text file of your choice:
#   anygauge train examples/pretrain.yaml data.train=book.txt
#   anygauge chat runs/pretrain --prompt "The king" --temperature 0.7
output: runs/pretrain
model:
  source: tiny_llama
  init: random
data:
  seq_len: 256
  val_size: 0.02
  test_size: 0.02
optimizer:
  lr: 3.0e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
schedule:
  warmup_steps: 30
  min_lr: 3.0e-4
train:
  batch_size: 8
  steps: 600
  log_every: 20
  eval_every: 200
checkpoint:
  every: 200
