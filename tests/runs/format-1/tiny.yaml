recipe: regression
device: cpu
task: {dim: 2, examples: 3, tasks: 3}
model: {layers: 1, width: 4, heads: 1, mlp_ratio: 1}
train: {steps: 2, batch_size: 4, warmup: 1, precision: float32}
readings: {every: 2, prompts: 8}
laplace: {prompts: 4}
