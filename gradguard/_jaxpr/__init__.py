"""Reading and interpreting a jaxpr, with everything that is nested in it.

Start at `sites.py`, which names each equation's place. `graph.py` follows the data flow without running anything,
`interpreter.py` runs a jaxpr with some equations replaced, and `observe.py` records values as it runs. `identify/`
tells which function an equation came from, `rewrite/` changes a jaxpr, and `compile/` shares executables. `flat.py`,
`entries.py`, `finiteness.py` and `devices.py` are small helpers for functions and arrays.
"""
