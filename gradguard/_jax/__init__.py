"""Every use of JAX that goes beyond its documented API, or that differs between its versions.

No other package reads a private attribute of JAX's, or knows the names of its private classes, functions and files.
Where an assumption here stops holding, the code often just finds no match and goes on. So each assumption has a canary
in `tests/jax_details/`: a test that runs the real JAX, and fails if it has changed.

The files here only read JAX's state, or add rules for gradguard's primitives. Those in `patches/` change JAX itself.

For a renamed parameter of an equation, such as a `scan`'s, start at `equations.py`.
"""
