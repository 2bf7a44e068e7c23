"""Derivatives at singular points, where JAX's own are NaN or inf. `gg.stabilize` and the proof of a fix use them.

1. `strong_zeros.py` differentiates again, with 0 * inf and 0 * NaN counted as 0. That is a first guess.
2. `limit_search.py` confirms or corrects it, with the limit of the derivative from points nearby.
3. `repair.py` puts the result in place of the entries that weren't finite.
"""
