# grok with the paper's 32 examples a prompt. The studies start from it.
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
    task:
      examples: 64
    train:
      optimizer: ivon
      steps: 3000
      batch_size: 24
      final_rate: 0.03
    ivon:
      lr: 0.05
      ess: 2e7
      hess_init: 0.003
      beta2: 0.9993
      weight_decay: 2e-5
      clip_radius: 0.04
      samples: 8
    readings:
      every: 200
      prompts: 512
