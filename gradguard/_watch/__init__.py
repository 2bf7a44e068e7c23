"""`gg.watch`, which traces a failing training run back to where it began to go wrong.

`watch.py` is the public wrapper, and `watcher.py` checks each step and decides what to do. `state_checks.py` finds
faults that fail no step. `history/` is what runs in every step, and `origin/` is the search that runs after a failure.
"""
