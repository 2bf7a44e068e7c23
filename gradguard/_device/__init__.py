"""What runs on the device in a healthy step, and how a failing step's arrays get to the host.

`detect.py` computes the flag, `tripwire.py` is the primitive that calls the host if it is set, and `alarm.py` says what
is sent. `lowering/` turns tripwires into a conditional. `transport.py`, `shards.py` and `callback.py` carry the arrays
to the host, where `pieces.py` holds them. `stats.py` has statistics of arrays, and `gg.tree_stats`.
"""
