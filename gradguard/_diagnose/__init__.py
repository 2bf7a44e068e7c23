"""Diagnosing one step: from a traced call and its arguments to evidence.

`pipeline.py` says which searches run, and in what order. Each kind of fault has a folder, and `values/`, `flow/` and
`two_points/` hold the measurements that several of them share.
"""
