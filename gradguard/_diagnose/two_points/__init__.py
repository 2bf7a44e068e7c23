"""Comparing a loss at two nearby points, to see which branch, kink or index makes its slope differ from its gradient.

`run.py` runs both points at once. `decisions.py` finds the places where they may part, and `held.py` makes the second
point decide as the first does. `gaps.py` measures what each operation adds to the difference.
"""
