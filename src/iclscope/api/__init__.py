"""What `iclscope.run` and `iclscope.load_run` do. The commands call the same code."""
