# With few tasks the model first memorises them, and generalises much later.
task:
  p: 7
  tasks: 16
  input_fraction: 0.8
  examples: 36
  layout: packed
  context: seen
model:
  layers: 2
  width: 48
  heads: 6
  positions: learned
  tied: false
train:
  optimizer: muon
  steps: 3600
  batch_size: 16
  warmup: 100
  final_rate: 0.1
muon:
  lr: 0.015
  weight_decay: 0.15
adamw:
  lr: 0.01
  weight_decay: 0.1
laplace:
  prompts: 64
readings:
  every: 100
  prompts: 512
