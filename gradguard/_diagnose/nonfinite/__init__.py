"""NaN and inf: `reproduce` the fault, `walk` back from it, and name the `culprit`."""
