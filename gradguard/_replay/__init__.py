"""Running a step again, to look inside it.

`replay.py` builds the program, `runner.py` runs a program, and `run.py` holds the result. `tape.py` and `loops.py` give
access to intermediate values. The rest are variations: in 64 bits, with some roundings switched off, or off the mesh.
"""
