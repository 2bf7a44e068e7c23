"""Finding the operation that made a NaN or an infinity.

1. `reproduce.py` gets a replay to show the fault.
2. `walk.py` goes back from the bad output to where the value began, with `bad_operands.py` for each operation.
3. `culprit.py` decides which operation is to blame, and `causes.py` why it failed.

Most other files add one detail to the evidence, such as the `where` that masks it, the order of the derivative, the
layer, the shard or the index in a `vmap`.
"""
