"""How a report gets from a failing step to the user: threads, time limits, errors, warnings and captures."""
