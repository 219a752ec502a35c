# Modular arithmetic at p = 11, which generalises in about a minute.
task:
  p: 11
  tasks: 96
  input_fraction: 0.8
  examples: 64  # With 32, some seeds learn the answer only up to its sign.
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
  steps: 1600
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
  prompts: 48
readings:
  every: 50
  prompts: 512

when:
  # The initial curvature is low, so that the posterior's width is learned by the time EU peaks.
  posterior=ivon:
    train:
      optimizer: ivon
      steps: 2000
      final_rate: 0.03
    ivon:
      lr: 0.05
      ess: 2e7
      hess_init: 0.003
      beta1: 0.8
      beta2: 0.9993
      weight_decay: 2e-5
      clip_radius: 0.04
      samples: 8
    readings:
      every: 125
