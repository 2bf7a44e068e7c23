"""Checks code that never imports gradguard, by replacing `jax.grad`, `jax.jit` and the like while it runs.

`patch.patched` is the way in, for `gradguard run`, the pytest plugin and the notebook extension.
"""
