"""Where a watched run went wrong: at a batch, in a leaf that drifted, or with steps that were too large."""
