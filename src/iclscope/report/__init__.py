"""Plots and pages, made from a run folder and nothing else."""
