"""`gg.compare(fun)`: a function against itself, as JAX may run it in other ways.

`compare.py` runs the checks, each of which has a file: `eager`, `vmapped`, `remat`, `sharded` and `products`. They
start from the `baseline`, which is the function under `jit` and also judges each gap. After a failure, `impure` looks
for state and randomness outside JAX, and `compiler` for an XLA pass. `search` finds the line.
"""
