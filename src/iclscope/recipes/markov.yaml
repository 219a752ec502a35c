# Walks on Markov chains with Dirichlet rows, after Park et al. 2025.
task:
  family: markov
  classes: 3
  length: 32
  alpha: 0.5
  tasks: 1024
model:
  layers: 2
  width: 48
  heads: 4
train:
  steps: 1500
  batch_size: 64
  warmup: 50
  final_rate: 0.01
muon:
  lr: 0.01
adamw:
  lr: 0.01
readings:
  every: 100
  prompts: 512
