"""Quicker ways to compute what `transformer.py` defines. Each is tested against that file."""
