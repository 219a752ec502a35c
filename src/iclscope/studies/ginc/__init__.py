"""The experiments of Xie et al. 2022 on GINC. They share their training runs."""
