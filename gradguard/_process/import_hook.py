"""Runs a function as soon as someone else has imported a module, without importing that module ourselves."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], object]) -> Callable[[], None]:
    """Call `action` once: now if the module `name` is imported already, and otherwise at the end of its import.

    Returns:
        A function that cancels the call, if it is still to come.
    """
    finder = _HookFinder(name, action)
    if sys.modules.get(name) is not None:
        action()
    else:
        sys.meta_path.insert(0, finder)
    return finder.remove


class _HookFinder:
    """An import finder that finds one module as Python would, and wraps its loader in a `_NotifyingLoader`.

    It stays in `sys.meta_path` until the module has run, since being found isn't being imported: a library may only be
    asking whether the module is installed, and an import that fails may be tried again.
    """

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action
        self._is_searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True  # the search below asks every finder, and so this one again
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = _NotifyingLoader(spec, self._finish)
            spec.loader = loader
        return spec

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def _finish(self) -> None:
        if self in sys.meta_path:
            self.remove()
            self._action()


class _NotifyingLoader:
    """Wraps a module's loader, to call `then` after the module has run.

    The real loader may be shared, so it is not changed.
    """

    def __init__(self, spec: ModuleSpec, then: Callable[[], None]) -> None:
        self._real: Any = spec.loader
        self._spec, self._then = spec, then

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._real
        self._real.exec_module(module)
        self._then()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)
