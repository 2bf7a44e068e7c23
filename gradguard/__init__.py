"""Checked gradients for JAX: the guilty line, the cause and a fix, from inside jit.

The public names are listed in `__init__.pyi`, and load on first use. So `gradguard run` and the pytest plugin
leave it to the user's code to import JAX, after it has set any environment variables.
"""

import importlib
from typing import Any

import lazy_loader

from ._process.import_hook import after_import as _after_import

_load, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# `from gradguard import *` leaves out the submodules, whose names a user may well have for something else.
__all__ = [name for name in _names if name not in ("extend", "sinks", "testing")]  # pyright: ignore[reportUnsupportedDunderAll]

# gradguard needs `jax.extend`, which imports part of Pallas, which adds two options to the key of JAX's caches. If
# that first happened while a jitted step was being traced, the step's next call would miss the cache and compile again.
_after_import("jax", lambda: importlib.import_module("jax.extend"))
# This module adds further options to that key.
_after_import("jax", lambda: importlib.import_module("._jax.patches.cache_keys", __name__))


def __getattr__(name: str) -> Any:
    value = _load(name)
    # From its first use on, gradguard notes the constants that JAX rounds. After a fault it is too late for that, since
    # the step has been traced.
    importlib.import_module("._jaxpr.compile.constants", __name__)
    return globals().setdefault(name, value)  # lazy-loader 0.4 would look it up again at every use


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%load_ext gradguard`."""
    importlib.import_module("._cli.extension", __name__).load(shell)


def unload_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%unload_ext gradguard`."""
    importlib.import_module("._cli.extension", __name__).unload()
