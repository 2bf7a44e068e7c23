"""Checks a training loop's jitted calls under `gradguard run` without copying what each one donates.

The full check, in `jitted_calls.py`, makes that copy, so that it has a failing call's arguments. Once a function has
been healthy for a while, it gets *quick calls* instead: each is made as it is, and its results are tested for a NaN. If
anything has gone wrong, its arguments are computed again from a snapshot, and it is made again with the full check. So
there is still only one place that judges a fault.

A quick call does wait for its test. An error that came some calls later would let the script delete its last good
checkpoint, or catch the error and go on from a state that is already spoiled.

Start with `quick_calls.py`. `plans.py` decides which calls may be made twice, and `witnesses.py` which of their results
need a test. `call_history.py` keeps their arguments.
"""
