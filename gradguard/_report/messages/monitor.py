"""Messages of `gg.monitor`."""
