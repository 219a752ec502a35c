"""The one way to call a user's model, for the posteriors, `Monitor` and the scorers."""
