"""Running a step again: as a whole, value by value, or wound to one iteration of a loop."""
