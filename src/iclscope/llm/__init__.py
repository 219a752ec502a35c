"""Scoring answers with pretrained language models."""
