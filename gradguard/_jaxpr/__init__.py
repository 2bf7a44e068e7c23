"""Reading and interpreting a jaxpr, with everything that is nested in it."""
