"""Letting a NaN pass if the program throws it away, for checks that the user didn't ask for."""
