"""Whether a learner is Bayesian, with what prior, and how unsure it is of the task."""
