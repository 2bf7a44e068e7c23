"""Finds the train step of a script that is running, with the arguments of its first call, for `gradguard audit`.

- How calls are seen: `hooks.py` wraps what `jax.jit` and the like return, and `plain_calls.py` sees Python functions.
- `search.py` follows those calls, and decides when it has seen enough.
- `candidate.py` keeps what is known of one function, and `updates.py` tells from its jaxpr whether it is a step.
- `split_step.py` makes one function of a gradient and an update that the script calls in turn.
"""
