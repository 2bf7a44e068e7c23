"""Which function or library an equation came from, whatever the user's code calls it."""
