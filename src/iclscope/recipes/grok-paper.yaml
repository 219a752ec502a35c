# Modular arithmetic at the paper's size.
# The task and model of Qchohi and Rossi 2026. They give no optimiser settings, so those are from
# He et al. 2024. It takes hours on a GPU and months on a laptop.
task:
  p: 29
  tasks: 256
  input_fraction: 0.8
  examples: 32
  layout: tokens
  parallelograms: true
  balanced: true
  context: held_out
model:
  layers: 6
  width: 512
  heads: 4
  positions: rotary
  tied: true
  init_std: 0.02
train:
  optimizer: adamw
  steps: 200000
  batch_size: 1024
  micro_batch: 32
  warmup: 10000
  final_rate: 0.1
  clip: null
adamw:
  lr: 1.5e-4
  beta1: 0.9
  beta2: 0.98
  weight_decay: 2.0
laplace:
  prompts: 128
readings:
  every: 1000
  prompts: 256

when:
  # Neither paper gives IVON settings, and these are untuned: they follow the GPT-2 recipe of
  # Shen et al. 2024, with a beta2 low enough for the curvature to be learned in this many steps.
  posterior=ivon:
    train:
      optimizer: ivon
    ivon:
      lr: 3e-4
      ess: 1e10
      hess_init: 1e-3
      beta2: 0.9999
      weight_decay: 1e-6
      clip_radius: 1e-3
