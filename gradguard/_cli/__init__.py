"""The command line and the pytest plugin. Nothing here imports JAX before the user's own code does."""

from .main import main

__all__ = ["main"]
