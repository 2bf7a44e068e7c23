"""Checks code that never imports gradguard, by replacing `jax.grad`, `jax.jit` and the like while it runs.

`patch.patched` is the way in, for `gradguard run`, the pytest plugin and the notebook extension.

- Which calls are checked: `replacements.py` lists the functions, and `callers.py` tells user code from a library's.
- The checks themselves: `losses.py`, `jitted_calls.py`, `equinox_modules.py` and `library_calls.py`.
- `quick/` checks the calls of a healthy training loop without copying what each one donates.
- Whether a fault is reported: `results.py` and `allowed.py`. `session.py` has the state that all checks share.
"""
