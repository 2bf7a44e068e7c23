"""Finds where a watched run began to go wrong: a batch, a drifting leaf, the step size, a conjugate or the state.

`investigation.py` makes the report, and `search.py` tries the kinds of origin in turn. A slow rise of the loss goes to
`divergence.py`. All of them experiment on a `HistoryReplay`.

A batch or an example is called *guilty* once a replay without it has been healthy.
"""
