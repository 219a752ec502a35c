"""Readings of a predictor, and the events and phases that they show."""
