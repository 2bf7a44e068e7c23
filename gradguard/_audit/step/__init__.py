"""`gg.audit_step`: checks of a train step that runs and is finite, and may still be wrong.

There is no reference to compare with, so the step is compared with itself. Each check is a function that gets a
`StepUnderAudit`, and is listed in `CHECKS` in `audit_step.py`:

- `replicas.py`: what should be equal on all devices is.
- `batch_split.py`: it doesn't matter which examples share a microbatch or a device. `split_causes.py` finds the line.
- `slope.py`: the optimizer gets the slope of the returned loss. `mismatch.py` measures the difference, `factors.py`
  knows what a factor may stand for, `slope_causes.py` finds the line, and `unknown_slopes.py` says when to claim
  nothing. `updates.py` has the faults that come after a right gradient.
- `keys.py`: random draws differ between devices, microbatches and steps.
- `frozen.py`: each leaf with a gradient moves.

What they share:

- `train_step.py` traces the user's step, and finds its state, its batch and its loss.
- `first_steps.py` runs that on the user's devices, until a warm-up is over.
- `recording.py` runs one step in 64 bits, an operation at a time, on one device.
- `gradient_paths.py` follows a gradient in that run from the backward pass to the new parameters.
- `true_slopes.py` differentiates the returned loss through the whole step.
- `lines.py` picks the user's line for an operation.
"""
