format_version: 1
seed: 0
device: cpu
posterior: laplace
task:
  family: modular
  p: 3
  tasks: 4
  input_fraction: 0.8
  examples: 32
  layout: packed
  parallelograms: false
  balanced: false
  context: seen
  repeats: false
  noise: 0.0
  curriculum: 0
model:
  kind: transformer
  layers: 1
  width: 4
  heads: 1
  mlp_ratio: 1
  mlp: relu
  first_attention: true
  positions: learned
  tied: false
  init_std: null
train:
  steps: 2
  batch_size: 40
  micro_batch: null
  optimizer: muon
  schedule: cosine
  warmup: 100
  final_rate: 0.1
  clip: 1.0
  precision: float32
  compile: attention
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
  lr: 0.05
  ess: 20000000.0
  hess_init: 0.003
  beta1: 0.9
  beta2: 0.9993
  weight_decay: 2.0e-05
  clip_radius: 0.04
  samples: 8
laplace:
  prompts: 96
  prior_precision: null
  samples: 2
readings:
  every: 100
  prompts: 8
