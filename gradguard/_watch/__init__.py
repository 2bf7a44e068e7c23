"""`gg.watch`. `history/` runs in every step, and `origin/` after a failure."""
