"""`gg.checked` (in `checked.py`), and `gg.checked_grad` and `gg.checked_value_and_grad` (in `grad.py`).

A call of either goes through these files, in this order:

1. `recording` runs the user's function so that it can be replayed later.
2. `flags` holds what the device has found wrong with the results.
3. `tripwires` sets a tripwire on those flags. A healthy step ends here.
4. `alarm` says what a failing step sends to the host, and `fault_info` what the host needs to know beside that.
5. `diagnose_step` turns that into a report, which goes to the function's `reporter`.
"""
