"""Closed forms and theorems."""
