"""Whether a learner follows Bayes' rule, whether its prior suits, and what that prior is."""
