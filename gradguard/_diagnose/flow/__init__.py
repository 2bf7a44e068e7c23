"""Measurements of a finite gradient on its way back, which the zero and scale diagnoses and the tables all read."""
