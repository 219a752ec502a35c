# Modular arithmetic from eight examples, by a curriculum that teaches the model to solve from two.
# The strong weight decay works against learning a table of the seen tasks.
task:
  p: 7
  tasks: 40
  input_fraction: 0.8
  examples: 9
  layout: packed
  context: seen
  curriculum: 3000
  lessons: pairs
  mastery: 0.85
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
  steps: 8000
  batch_size: 96
  warmup: 100
  final_rate: 0.2
muon:
  lr: 0.008
  weight_decay: 0.3
adamw:
  lr: 0.005
  weight_decay: 0.1
laplace:
  prompts: 256
readings:
  every: 250
  prompts: 1024
