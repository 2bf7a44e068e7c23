"""Pairing a JAX model's weights with those of another framework's model, by their values. Nothing here imports one.

The JAX arrays are called *leaves*, and the other framework's *tensors*. `layouts.py` finds where a leaf's entries lie
in a tensor. `options.py` lists all ways in which equal values allow to pair the two sides, and `pairing.py` chooses
among those by the gradients.
"""
