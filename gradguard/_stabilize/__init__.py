"""`gg.stabilize`, whose repairs are in `_repair`, and `gg.bypass`."""
