# Concept inference on the GINC data, with a small LSTM.
# At this size it gains more from examples than the transformer does, in half the time.
# The window holds the paper's longest prompt. With a shorter one, examples help a transformer less.
task:
  family: hmm
  vocabulary: 50
  concepts: 5
  window: 720
  examples: 16
  example_length: 5
  smoothing: 0.01
model:
  kind: lstm
  layers: 2
  width: 96
  heads: 2
  positions: rotary
train:
  optimizer: muon
  steps: 2400
  batch_size: 2
  warmup: 50
  final_rate: 0.03
muon:
  lr: 0.01
  weight_decay: 0.2
laplace:
  prompts: 8
readings:
  every: 400
  prompts: 1024

when:
  model.kind=transformer:
    model:
      layers: 4
      width: 64
  # Each weight sample costs a forward pass, so there are fewer prompts and readings.
  posterior=ivon:
    train:
      optimizer: ivon
    ivon:
      lr: 0.05
      ess: 2e7
      hess_init: 0.003
      beta2: 0.999
      weight_decay: 2e-5
      clip_radius: 0.04
      samples: 4
    readings:
      every: 600
      prompts: 256
