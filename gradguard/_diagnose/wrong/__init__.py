"""Why a derivative disagrees with finite differences.

`blame.py` tries the possible causes in turn, each with a file of its own: a custom rule, shards that should be equal,
an index out of bounds, a tie at a `where` or a kink, a solver, and a guard with a narrow threshold.
"""
