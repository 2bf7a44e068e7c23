"""Gradients that vanish or explode.

`explain.py` is the way in to `trends.py`, for a loop or a stack of layers, and `operations.py`, for a single operation
such as a saturated `tanh`, and for narrow dtypes. `cancelled.py` finds gradients that are only the rounding error of
terms that cancel.
"""
