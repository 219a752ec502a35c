"""`iclscope explain`: what a model's heads and activations do, beside what Bayes' rule does."""
