format_version: 2
seed: 0
device: cpu
posterior: laplace
task:
  family: urn
  classes: 3
  length: 8
  alpha: 1.0
  tasks: 3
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
  steps: 4
  batch_size: 4
  micro_batch: null
  optimizer: muon
  schedule: cosine
  warmup: 1
  final_rate: 0.01
  clip: 1.0
  precision: float32
  compile: none
  variance_gradient: 0.0
  start_from: null
  start_step: null
adamw:
  lr: 0.003
  beta1: 0.9
  beta2: 0.98
  weight_decay: 0.1
muon:
  lr: 0.005
  momentum: 0.95
  weight_decay: 0.1
readings:
  every: 2
  prompts: 8
  keep_mb: 512.0
  rollouts: 32
  task_uncertainty: false
ivon:
  lr: 0.05
  ess: 20000000.0
  hess_init: 0.003
  beta1: 0.9
  beta2: 0.9993
  weight_decay: 2.0e-05
  clip_radius: 0.04
  samples: 2
laplace:
  prompts: 4
  prior_precision: null
  samples: 64
ensemble:
  members: 4
