"""Messages of `gg.sweep`."""
