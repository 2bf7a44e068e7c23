"""The evidence for a failed `gg.check`, and for a safe function such as `gg.safe_log` that had to clamp its input."""
