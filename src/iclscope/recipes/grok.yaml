# In-context modular arithmetic, cut down until it generalises in minutes on a laptop.
task:
  p: 11
  tasks: 96
  input_fraction: 0.8
  examples: 32
  layout: packed
  context: seen
model:
  layers: 2
  width: 64
  heads: 8
  positions: learned
  tied: false
train:
  optimizer: muon
  steps: 3200
  batch_size: 40
  warmup: 100
  final_rate: 0.1
muon:
  lr: 0.015
  weight_decay: 0.1
adamw:
  lr: 0.01
  weight_decay: 0.1
laplace:
  prompts: 96
readings:
  every: 100
  prompts: 1024

when:
  posterior=ivon:
    train:
      optimizer: ivon
      steps: 8000
      final_rate: 0.03
    ivon:
      lr: 0.1
      ess: 1e7
      hess_init: 0.01
      beta2: 0.999
      weight_decay: 2e-5
      clip_radius: 0.03
      samples: 8
    readings:
      every: 400
      prompts: 512
