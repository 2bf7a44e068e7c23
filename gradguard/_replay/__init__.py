"""Running a step again, to look inside it.

`replay.py` builds the program, `runner.py` runs a program, and `run.py` holds the result. `tape.py` and `loops.py` give
access to intermediate values. `host.py` and `reuse.py` make that faster.

- With other arithmetic: `float64_run.py` and `switched.py`. `bounded.py` makes sure that their loops still end.
- On the mesh of a large sharded step: `sharded.py`.
- Off the mesh: `meshes.py`, `unsharded.py` and `rule_programs.py`.
- Past a solver that gave up on a NaN: `solver_nan.py`.
"""
