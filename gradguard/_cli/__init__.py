"""The command line, the pytest plugin and the notebook extension. None imports JAX before the user's code does."""

from .main import main

__all__ = ["main"]
