"""Derivatives that disagree with finite differences.

`blame` tests the suspects in turn: custom `rules`, unequal `shards`, `indices` out of bounds, `ties`, `solvers` and
narrow `guards`.
"""
