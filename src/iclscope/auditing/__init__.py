"""The audit of a few-shot prompt on a user's own table."""
