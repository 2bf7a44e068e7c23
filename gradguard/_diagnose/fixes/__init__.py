"""Finding a fix, and proving it: the failing step is run again with the change, and compared with the truth.

`prove.py` leads the search, through these stages:

1. `candidates.py` proposes changes, which `source/` writes as edits of the user's files.
2. `trials.py` runs the step with them.
3. `evaluate.py` compares the result with the truth from 64 bits, which `reference.py` has.
4. `regressions.py` tests at other inputs that the change breaks nothing.
"""
