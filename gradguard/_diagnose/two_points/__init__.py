"""Experiments on two nearby points at once: `run` makes them, and `decisions` and `held` make one follow the other."""
