"""Checks a training loop's jitted calls under `gradguard run` without waiting for each, or copying what it donates.

The ordinary check, in `jitted_calls.py`, does both, so that it has a failing call's arguments and results. Once a
function has been healthy for a while, its calls are *lagged* instead: each is only dispatched, with a test of its
results that is read a few calls later. If anything has gone wrong, the calls are made again from a snapshot, with the
ordinary check. So there is still only one place that judges a fault.

Start with `lagged_calls.py`. `plans.py` decides which calls may be made twice, and `witnesses.py` which of their
results need a test. `call_history.py` keeps their arguments. `gates.py` notices when the script is about to use
a result.
"""
