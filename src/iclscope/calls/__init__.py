"""The one way to call a user's model, and to tell what its output means.

`batches` passes a batch to a model, and `labels` reads the masks and targets in it. `meaning` says
what an output stands for, and `outputs` applies that to a whole model. `heads` finds the last
linear layer, with the help of `layers`, `routes` and `links`. `isolation` undoes side effects.
"""
