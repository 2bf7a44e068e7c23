"""Installs the functions of `replacements.py` in JAX and the other libraries, and takes them out again."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from ..._process.import_hook import after_import
from .replacements import REPLACERS
from .session import Handler, Session
from .wrappers import Function

T = TypeVar("T")


def _early_importers() -> Iterator[dict[str, Any]]:
    """The globals of each imported module of Keras and NumPyro, which may have done `from jax import grad` already."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("keras", "numpyro") and isinstance(module, types.ModuleType):
            yield vars(module)


@contextlib.contextmanager
def patched(handler: Handler, rules: Iterable[str] = (), namespace: dict[str, Any] | None = None) -> Iterator[Session]:
    """Replace the transforms of the libraries that are imported already, and of the others once they are.

    Args:
        handler: Gets each report.
        rules: Those of `--allow`.
        namespace: A notebook's globals, which may hold some of the original transforms already.
    """
    session = Session(handler, rules)
    with replaced(REPLACERS, session, namespace):
        yield session


@contextlib.contextmanager
def replaced(
    replacers: Mapping[str, Mapping[str, Callable[[Function, T], Function]]],
    shared: T,
    namespace: dict[str, Any] | None = None,
) -> Iterator[None]:
    """Install a table like `REPLACERS`. Each replacer gets the original function, and `shared`."""
    undo = contextlib.ExitStack()

    def replace(owner: Any, name: str, replacer: Callable[[Function, T], Function]) -> None:
        original = getattr(owner, name)
        replacement = functools.update_wrapper(replacer(original, shared), original)
        if isinstance(owner, types.ModuleType):
            # Pickle saves a function as its module and its name, and checks that it is found there.
            replacement.__module__, replacement.__qualname__ = owner.__name__, name
        setattr(owner, name, replacement)
        undo.callback(setattr, owner, name, original)
        rebind(original, replacement)
        undo.callback(rebind, replacement, original)

    def rebind(old: object, new: object) -> None:
        for names in [namespace or {}, *_early_importers()]:
            names.update({name: new for name, value in list(names.items()) if value is old})

    def patch(library: str) -> None:
        from ..._settings import settings

        if not settings.enabled:
            return
        for path, replacer in replacers[library].items():
            *parents, name = path.split(".")
            replace(functools.reduce(getattr, parents, sys.modules[library]), name, replacer)

    with undo:
        # A script may set its environment before it imports a library, so the import is left to it.
        for library in replacers:
            cancel = after_import(library, functools.partial(patch, library))
            undo.callback(cancel)
        yield
