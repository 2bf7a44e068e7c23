"""Writing files safely, and checking what is read from them."""
