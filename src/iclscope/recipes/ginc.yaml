# The GINC data, with a model small enough to train in minutes on a laptop.
# The window matters: with 200 tokens or fewer, examples help a transformer much less.
task:
  family: hmm
  vocabulary: 50
  concepts: 5
  window: 400
  examples: 16
  example_length: 5
  smoothing: 0.01
model:
  layers: 4
  width: 64
  heads: 2
  positions: rotary
train:
  optimizer: muon
  steps: 2100
  batch_size: 4
  warmup: 50
  final_rate: 0.03
muon:
  lr: 0.01
  weight_decay: 0.2
laplace:
  prompts: 16
readings:
  every: 300
  prompts: 1024

when:
  model.kind=lstm:
    model:
      layers: 2
      width: 96
