format_version: 1
monitor:
  model: Sequential
  head: '0'
  likelihood: categorical
  posterior: laplace
  samples: 16
  every: null
