format_version: 1
seed: 1
device: cpu
posterior: laplace
task:
  family: regression
  dim: 2
  examples: 3
  noise_variance: 0.25
  tasks: 3
  prior: gaussian
  layout: packed
model:
  kind: transformer
  layers: 1
  width: 4
  heads: 1
  mlp_ratio: 1
  positions: learned
  tied: false
  init_std: null
train:
  steps: 2
  batch_size: 4
  micro_batch: null
  optimizer: muon
  schedule: cosine
  warmup: 1
  final_rate: 0.03
  clip: 1.0
  precision: float32
adamw:
  lr: 0.003
  beta1: 0.9
  beta2: 0.98
  weight_decay: 0.1
muon:
  lr: 0.01
  momentum: 0.95
  weight_decay: 0.1
ivon:
  lr: 0.05
  ess: 20000000.0
  hess_init: 0.003
  beta1: 0.9
  beta2: 0.9993
  weight_decay: 2.0e-05
  clip_radius: 0.04
  samples: 8
laplace:
  prompts: 4
  prior_precision: null
  samples: 64
readings:
  every: 2
  prompts: 8
