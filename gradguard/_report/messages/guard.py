"""Messages of `gg.guard`."""
