"""Scalars as JSON holds them, and as a message shows them."""
