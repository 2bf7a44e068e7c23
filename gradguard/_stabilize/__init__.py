"""`gg.stabilize`. The repairs that it makes are in `_repair`."""
