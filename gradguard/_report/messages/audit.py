"""Messages of `gg.audit`."""
