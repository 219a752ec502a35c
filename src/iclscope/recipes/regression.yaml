# The paper's regression task, with a small model that also learns its variance.
task:
  family: regression
  dim: 8
  examples: 16
  noise_variance: 0.25
  tasks: 4096
  layout: packed
model:
  layers: 4
  width: 48
  heads: 2
  mlp: gated
  mlp_ratio: 2
  positions: learned
train:
  optimizer: muon
  steps: 7000
  batch_size: 64
  warmup: 100
  final_rate: 0.03
  variance_gradient: 10
muon:
  lr: 0.01
  weight_decay: 0.03
adamw:
  lr: 0.003
laplace:
  prompts: 256
readings:
  every: 250
  prompts: 1024

when:
  # IVON's settings were tuned on this model.
  posterior=ivon:
    model:
      layers: 3
      width: 64
      heads: 4
      mlp: relu
      mlp_ratio: 4
    train:
      optimizer: ivon
      steps: 4500
      variance_gradient: 0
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
