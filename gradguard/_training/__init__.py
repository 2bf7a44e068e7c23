"""What goes into an optax optimizer: `gg.guard` and `gg.monitor`. `gg.probe` shares the monitor's sinks."""
