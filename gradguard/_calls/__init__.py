"""Taking a user's call apart into arrays and the rest, and tracing it without changing anything.

- Start at `call.py`. It takes arguments and results apart with `trees.py`, `layout.py`, `names.py` and `flax_nnx.py`.
  `derivative.py` says which arguments are differentiated, and `subject.py` is what a diagnosis is given.
- Eager code: `logging_trace.py` writes an `operation_log.py` as it runs, and `known_values.py` traces code that
  branches on values.
- Tracers in the user's own objects: `closure.py`, `detached.py` and `leaks.py`, with `places.py`.
"""
