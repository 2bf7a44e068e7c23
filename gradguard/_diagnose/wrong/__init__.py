"""Derivatives that disagree with finite differences.

`blame` tests the suspects in turn: custom `rules`, `solvers`, `indices` out of bounds, `ties` and narrow `guards`.
"""
