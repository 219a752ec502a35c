"""Talking to an OpenAI-compatible server: for its log-probabilities, or for sampled replies."""
