"""The `safe_*` functions, whose derivatives are finite at singular points, and `clip_gradient` and `scale_gradient`."""
