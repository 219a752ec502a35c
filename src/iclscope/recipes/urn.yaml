# Draws from an urn with a Dirichlet prior, after Wurgaft et al. 2025.
task:
  family: urn
  classes: 8
  length: 32
  alpha: 1.0
  tasks: 2048
model:
  layers: 1
  width: 64
  heads: 4
train:
  steps: 1500
  batch_size: 128
  warmup: 50
  final_rate: 0.01
muon:
  lr: 0.005
adamw:
  lr: 0.003
readings:
  every: 100
  prompts: 512
