# Modular arithmetic from 31 examples, by a curriculum that teaches the model to combine two.
# It finds an example on each axis. Few of its queries are no multiple of an example, so it scores
# many prompts.
task:
  p: 11
  tasks: 100
  input_fraction: 0.8
  examples: 32
  layout: packed
  context: seen
  curriculum: 3000
  lessons: axes
  mastery: 0.8
model:
  layers: 5
  width: 64
  heads: 4
  mlp: gated
  mlp_ratio: 2
  first_attention: false
  positions: none
train:
  optimizer: muon
  steps: 10000
  batch_size: 28
  warmup: 100
  final_rate: 0.2
muon:
  lr: 0.005
  weight_decay: 0.15
  embeddings: true
adamw:
  lr: 0.003
  weight_decay: 0.1
laplace:
  prompts: 128
readings:
  every: 1000
  prompts: 4096
