"""Measuring each value of a loss and its gradient, for `zero/`, `scale/` and the tables of `gg.gradient_flow`."""
