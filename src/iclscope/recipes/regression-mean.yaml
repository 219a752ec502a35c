# The regression task, with a model that squared error alone shapes. The studies start from it.
task:
  family: regression
  dim: 8
  examples: 16
  noise_variance: 0.25
  tasks: 4096
  layout: packed
model:
  layers: 3
  width: 64
  heads: 4
  positions: learned
train:
  optimizer: muon
  steps: 4500
  batch_size: 64
  warmup: 100
  final_rate: 0.03
muon:
  lr: 0.01
  weight_decay: 0.1
adamw:
  lr: 0.003
laplace:
  prompts: 256
readings:
  every: 150
  prompts: 1024

when:
  posterior=ivon:
    train:
      optimizer: ivon
    ivon:
      lr: 0.03
      ess: 2e7
      hess_init: 0.003
      beta2: 0.9993
      weight_decay: 2e-5
      clip_radius: 0.04
      samples: 8
    readings:
      every: 300
      prompts: 512
