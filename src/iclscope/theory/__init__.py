"""Closed forms and theorems: those of Xie et al. on mixtures of HMMs, and the linear model's."""
