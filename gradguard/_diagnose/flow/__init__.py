"""Measuring each value of a loss and its gradient, for `zero/`, `scale/` and the tables of `gg.gradient_flow`.

`measure.py` makes the run, and `tables.py` presents it. `forward_mode.py` and `nearby.py` run the loss again, with a
tangent or at other parameters. Nothing here finds a fault: a saturated `tanh` is found in `scale/operations.py` or, if
its gradient is exactly 0, in `zero/reasons.py`.
"""
