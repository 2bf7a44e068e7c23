"""Looking at the values of a replay, and at which of their entries were computed from which.

The searches in `nonfinite/` and `roots/` both go backwards through a program with these.

`scope.py` reads values, also inside loops and branches. `masks.py` marks entries, and `dependencies.py` follows them.
"""
