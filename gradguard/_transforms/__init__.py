"""The transforms that users wrap their functions in."""
