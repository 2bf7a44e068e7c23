"""Running a function in 64 bits, whether or not the user has turned them on. `gg.in_float64` is here."""
