"""`compare_optimizers`, in `compare.py`.

`steps.py` runs `torch_side.py` and `optax_side.py` on the same weights and gradients. Where their updates differ,
`causes.py` tries other settings in the formulas of `rules.py`.
"""
