"""The theorems of Xie et al. 2022, checked with the exact predictor. No model is trained."""
