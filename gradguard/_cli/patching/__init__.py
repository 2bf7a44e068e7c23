"""Checks for code that never imports gradguard, put in by replacing the transforms that it calls."""
