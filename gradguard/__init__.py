"""Checked gradients for JAX: the guilty line, the cause and a fix, from inside jit.

The names in `_api` load on first use. So `gradguard run` and the pytest plugin leave it to the user's code to import
JAX, after it has set any environment variables.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._api.import_hook import after_import as _after_import

# gradguard needs `jax.extend`, which imports part of Pallas, which adds two options to the key of JAX's caches. If
# that first happened while a jitted step was being traced, the step's next call would miss the cache and compile again.
_after_import("jax", lambda: importlib.import_module("jax.extend"))
_after_import("jax", lambda: importlib.import_module("._program.retracing", __name__))  # it adds one more


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%load_ext gradguard`."""
    importlib.import_module("._cli.extension", __name__).load(shell)


def unload_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%unload_ext gradguard`."""
    importlib.import_module("._cli.extension", __name__).unload()


if TYPE_CHECKING:
    from ._api.checking import *  # noqa: F403
    from ._api.diagnosing import *  # noqa: F403
else:
    _SUBMODULES = ("extend", "sinks", "testing")
    _GROUPS = ("checking", "diagnosing")  # a group is loaded only for a name that no earlier one has

    def _load(group: str) -> list[str]:
        """Put the names of a group into this module, and return them."""
        module = importlib.import_module(f"._api.{group}", __name__)
        for name in module.__all__:
            globals().setdefault(name, getattr(module, name))  # a test may have put a mock there
        return module.__all__

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f".{name}", __name__)
        if name == "__all__":
            return globals().setdefault(name, sorted(public for group in _GROUPS for public in _load(group)))
        if not name.startswith("_"):
            for group in _GROUPS:
                if name in _load(group):
                    return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), *_SUBMODULES]
