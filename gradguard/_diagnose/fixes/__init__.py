"""Fixes are proven: the failing step is replayed with the change, and one that doesn't help is not offered."""
