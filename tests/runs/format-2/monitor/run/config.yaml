format_version: 2
monitor:
  model: Sequential
  head: '2'
  likelihood: gaussian
  posterior: laplace
  samples: 16
  every: null
