"""Which label-free signal names a run's phase best."""
