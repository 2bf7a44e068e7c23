"""`gg.compare`: whether two programs agree, and if not, where they part. Start at `pair.py`.

- Whether: `program.py` runs a side in 64 bits, and `summary.py` keeps its results short. `agreement.py` judges the gaps
  against the `noise.py` of such a run. If the formulas agree, `rounding.py` and `lost_digits.py` look at the dtypes.
- Where: `locate.py`. It takes `fingerprints.py` of all values of both sides, finds their `twins.py`, and ranks the
  `suspects.py` that have none. `edits.py`, `variables.py` and `substitution.py` make the `trials.py` that confirm one.
  `stops.py` and `draws.py` look for two faults that twins can't show. `patterns.py` and `growth.py` describe the gap.
- `stored.py` saves a side. `itself/` compares one function with other ways to run it.
"""
