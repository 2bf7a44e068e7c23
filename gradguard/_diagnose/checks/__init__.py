"""Conditions that the user stated with `gg.check`, and those that safe primitives imply."""
