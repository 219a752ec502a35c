"""Scoring answers with pretrained language models.

`spec.open_model` gives a `LanguageModel` (`interface`), which scores the requests that `templates`
or `wording` write. It is one of two kinds:

- `local` loads a model (`models`), turns requests into `tokens`, and runs the `scorer`.
- `served` asks a `server`, for its log-probabilities or else for sampled replies.

`sameness` tells whether a model is still the one that gave some stored scores.
"""
