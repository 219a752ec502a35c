# The paper's p = 29 and 256 tasks on a laptop, by a curriculum and long prompts.
# They are four times the paper's length, so that nearly every query can be answered by ratio.
task:
  p: 29
  tasks: 256
  input_fraction: 0.8
  examples: 128
  parallelograms: true
  layout: packed
  context: seen
  curriculum: 2000
  mastery: 0.75
model:
  layers: 2
  width: 96
  heads: 2
  mlp: gated
  mlp_ratio: 3
  first_attention: false
  positions: none
train:
  optimizer: muon
  steps: 8000
  batch_size: 8
  warmup: 100
  decay_warmup: 2000  # Strong decay stalls the lessons, and afterwards helps on unseen inputs.
  final_rate: 0.1
muon:
  lr: 0.017
  weight_decay: 0.25
  embeddings: true  # Under AdamW, one frequency can crowd the others out of them.
adamw:
  lr: 0.01
laplace:
  prompts: 48
readings:
  every: 300
  prompts: 512
