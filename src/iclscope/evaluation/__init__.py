"""Scoring any predictor: its metrics, its probes, and the events and phase of a run."""
