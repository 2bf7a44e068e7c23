"""The `safe_*` functions, whose derivatives are finite at singular points, and `clip_gradient` and `scale_gradient`.

The public functions are in `elementwise.py`, `norms.py`, `softmax.py`, `linalg.py`, `branch.py` and `backward.py`.
`quotients.py` and `ties.py` serve `linalg.py`, and `floats.py` serves all.
"""
