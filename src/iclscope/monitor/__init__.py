"""`Monitor`: evaluations of a user's own model, from inside their own training loop.

When it is made, `collecting` copies their prompts, `cases` tries the model on them, and `baseline`
fits a simple rival. When `cadence` says so, `measuring` evaluates the model, `history` and `best`
judge the result, and `kept_weights` and `recording` store it. `replay` loads users' checkpoints.
"""
