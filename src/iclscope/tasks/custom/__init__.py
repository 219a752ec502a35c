"""A task family in the user's own file. `docs/extending.md` gives the contract."""
