"""Checks code that never imports gradguard, by replacing `jax.grad`, `jax.jit` and the like while it runs.

`patch.patched` is the way in, for `gradguard run`, the pytest plugin and the notebook extension.

- Which calls are checked: `replacements.py` lists the functions, and `callers.py` tells user code from a library's.
- The checks themselves: `losses.py`, `jitted_calls.py`, `equinox_modules.py` and `library_calls.py`.
- `lagging/` checks the calls of a training loop a few calls late, so that it needn't wait for each.
- Whether a fault is reported: `results.py` and `allowed.py`. `session.py` has the state that all checks share.
"""
