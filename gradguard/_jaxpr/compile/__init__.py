"""Compiling a jaxpr once for all who run it, and estimating the memory that it needs."""
