"""Checked gradients for JAX: the guilty line, the cause and a fix, from inside jit.

The names in `_api` load on first use. So `gradguard run` and the pytest plugin leave it to the user's code to import
JAX, after it has set any environment variables.
"""

import importlib
import sys
import traceback
from typing import TYPE_CHECKING, Any

_IMPORTERS = ("importlib._bootstrap", "runpy")


def _for_command_line() -> bool:
    """Whether this package is being imported only as the parent of its command or its pytest plugin."""
    importers = (
        frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals.get("__name__") in _IMPORTERS
    )
    wanted = (frame.f_locals.get("name") or frame.f_locals.get("mod_name") for frame in importers)
    return any(str(name).startswith(("gradguard._cli", "gradguard.__main__")) for name in wanted)


# This import changes the key of JAX's caches. Left until a first use inside `jit`, it would compile that step twice.
if not _for_command_line():
    importlib.import_module("jax.extend")

if TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name in ("sinks", "testing"):
            return importlib.import_module(f".{name}", __name__)
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("._api", __name__)
            globals().update({key: getattr(api, key) for key in ("__all__", *api.__all__)})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "sinks", "testing"]
