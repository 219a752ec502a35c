"""Mixtures of hidden Markov models. The names exported here are public."""

from iclscope.tasks.hmm.concept_file import read_mixture
from iclscope.tasks.hmm.filter import Filter

__all__ = ["Filter", "read_mixture"]
