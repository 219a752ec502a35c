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
  # IVON leaves the first plateau later than Muon, and longer prompts shorten that plateau. A high
  # initial curvature keeps its early steps small; with 0.01, it ends less accurate.
  posterior=ivon:
    task:
      examples: 48
    train:
      optimizer: ivon
      steps: 4000
      batch_size: 28
      final_rate: 0.03
    ivon:
      lr: 0.1
      ess: 1e7
      hess_init: 0.1
      beta2: 0.999
      weight_decay: 2e-5
      clip_radius: 0.05
      samples: 8
    readings:
      every: 200
      prompts: 512
