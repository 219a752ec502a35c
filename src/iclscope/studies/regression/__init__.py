"""The studies of Raventós et al. 2023."""
