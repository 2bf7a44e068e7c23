"""The root cause of a NaN or an infinity: an earlier line's rounding, the compiler's fusion, or a value that has grown.

`explain.py` is the way in. `suspects.py` follows the failing operation's operand back to operations whose rounding may
have made it, and `check_in_float64.py` tests those. If the operation overflowed, `growth.py` measures how its operand
became so large.
"""
