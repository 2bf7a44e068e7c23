"""Testing a patch of a large step on an *excerpt*: the operations around the edit, with the values that reach them.

A proof runs a step about fifty times, many of them in 64 bits. But most of a large model is the same with and without
the patch, and by the chain rule its gradient is right if the edited part's is right for any cotangent.

1. `alignment.py` finds the operations that the patch changes.
2. `selection.py` chooses those around them, and `programs.py` makes the two small steps.
3. `failing_rows.py` cuts their large arrays down to the rows that fail, with `fewer_rows.py`.
4. `judge.py` runs the usual tests on those, and says which of their verdicts hold for the whole step.
"""
