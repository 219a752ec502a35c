"""Configuration, optimisers, and the one training loop."""
