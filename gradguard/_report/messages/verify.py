"""Messages of `gg.verify`."""
