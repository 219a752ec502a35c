format_version: 1
seed: 0
device: cpu
posterior: laplace
task:
  family: modular
  p: 3
  tasks: 4
  input_fraction: 0.8
  examples: 4
  layout: packed
  parallelograms: false
  balanced: false
  context: seen
  repeats: false
  noise: 0.0
model:
  layers: 1
  width: 4
  heads: 1
  mlp_ratio: 1
  positions: learned
  tied: false
  init_std: null
train:
  steps: 8
  batch_size: 4
  micro_batch: null
  optimizer: muon
  warmup: 2
  final_rate: 0.1
  clip: 1.0
  precision: float32
adamw:
  lr: 0.01
  beta1: 0.9
  beta2: 0.98
  weight_decay: 0.1
muon:
  lr: 0.015
  momentum: 0.95
  weight_decay: 0.1
ivon:
  lr: 0.1
  ess: 10000000.0
  hess_init: 0.1
  beta1: 0.9
  beta2: 0.999
  weight_decay: 2.0e-05
  clip_radius: 0.05
  samples: 2
laplace:
  prompts: 8
  prior_precision: null
  samples: 4
readings:
  every: 4
  prompts: 16
