"""Derivatives that disagree with finite differences: `blame` tests the custom `rules` and the `solvers` in turn."""
