"""Pretrained language models: scoring, and the audit of a few-shot prompt."""
