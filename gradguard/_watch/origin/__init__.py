"""Finds where a watched run began to go wrong: a batch, a leaf that drifted, too large steps or a missing conjugate.

`investigation.py` makes the report, and `search.py` tries the kinds of origin in turn. All of them experiment on a
`HistoryReplay`. A batch or an example is called *guilty* once a replay without it has been healthy.
"""
