"""Our own questions about which learners are Bayesian, and from when."""
