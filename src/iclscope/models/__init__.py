"""Models. They know a task only by its `Layout`."""
