"""How a report gets from a failing step to the user: threads, time limits, errors, warnings and captures.

A tripwire hands a `Fault` to its function's `Channel`. The channel puts it in a `FaultQueue`, whose `Deduplicator` has
it explained unless an earlier step had the same fault. `stopping` and `waiting` decide where the error is then raised.
`pause` tells a replay when it may use the training loop's mesh.

`budget.py` and `deadline.py` limit a diagnosis's time, `output.py` and `notebook.py` show a report, and `capture.py`
saves a failing step in the format of `capture_format.py`.
"""
