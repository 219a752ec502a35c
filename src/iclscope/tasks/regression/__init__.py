"""In-context linear regression (Raventós et al. 2023), and its Bayes estimators."""
