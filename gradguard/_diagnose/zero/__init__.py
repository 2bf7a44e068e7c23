"""Leaves whose gradient is all zero: where the flow is cut (`search`), and why (`cuts`)."""
