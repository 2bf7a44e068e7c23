"""What goes into an optax optimizer: `gg.guard` and `gg.monitor`. `gg.probe` shares the monitor's sinks.

The other files are shared: `wrapping.py` has the guard's and the monitor's common helpers, `traced_step.py` runs an
optimizer's step twice to save memory, `records.py` carries records to sinks, and `trackers.py` has two of the sinks.
"""
