"""Testing a patch of a large step on an *excerpt*: the operations around the edit, with the values that reach them.

A proof runs a step about fifty times, many of them in 64 bits. But most of a large model is the same with and without
the patch, and by the chain rule its gradient is right if the edited part's is right for any cotangent.

1. `cut.py` makes the excerpt. `alignment.py` finds the operations that the patch changes, `selection.py` chooses those
   around them, and `programs.py` makes two small steps of them.
2. `failing_rows.py` cuts their large arrays down to the rows that fail, with `fewer_rows.py`.
3. `judge.py` runs the usual tests on those, and says which of their verdicts hold for the whole step. For a
   kink, `kinks.py` has to confirm that.
"""
