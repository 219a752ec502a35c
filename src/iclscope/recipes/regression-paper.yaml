# Regression at the paper's size.
# The task and base model of Raventós et al. 2023, just past their threshold. The blocks are ours at
# their width and depth. It takes hours on a GPU and days on a laptop.
task:
  family: regression
  dim: 8
  examples: 16
  noise_variance: 0.25
  tasks: 32768
  layout: tokens
model:
  layers: 8
  width: 128
  heads: 2
  positions: learned
  init_std: 0.02
train:
  optimizer: adamw
  steps: 500000
  batch_size: 256
  schedule: linear
  warmup: 250000
  final_rate: 0
  clip: null
adamw:
  lr: 1e-3
  beta2: 0.999
  weight_decay: 0
laplace:
  prompts: 256
readings:
  every: 5000
  prompts: 2048

when:
  # The paper does not use IVON, and these settings are untuned.
  posterior=ivon:
    train:
      optimizer: ivon
      clip: 1
    ivon:
      lr: 1e-3
      ess: 1e9
      hess_init: 1e-2
      beta2: 0.9999
      weight_decay: 1e-6
      clip_radius: 1e-2
