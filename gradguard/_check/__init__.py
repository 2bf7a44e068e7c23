"""`gg.check` and its relatives: conditions that the user states."""
