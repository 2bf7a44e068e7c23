"""Checks for code that never imports gradguard: JAX's, Equinox's and Flax's transforms are replaced while it runs.

Only calls from the user's own code are changed, since libraries make NaNs on purpose and handle them.
"""

import contextlib
import functools
import importlib.abc
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .._report import Report

Handler = Callable[[Report], Any]

_GRADIENTS = {"jax": ("grad", "value_and_grad"), "equinox": ("filter_grad", "filter_value_and_grad")}
_GRADIENTS["flax.nnx"] = _GRADIENTS["jax"]
_COMPILERS = {"jax": ("jit", "pmap"), "equinox": ("filter_jit",), "flax.nnx": ("jit",)}

_local = threading.local()


def _from_user() -> bool:
    """Whether a transform was asked for by the user's code."""
    from .._program import source

    return source.authorship(sys._getframe(2).f_code.co_filename) == source.USER


def _checked_loss(fun: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    """A gradient that is taken inside a loss is left to the outer check, which sees whether it matters."""
    from .._transforms.checked import watching

    @functools.wraps(fun, updated=())
    def outermost(*args: Any, **kwargs: Any) -> Any:
        before, _local.inside = getattr(_local, "inside", False), True
        try:
            return fun(*args, **kwargs)
        finally:
            _local.inside = before

    checked = watching(outermost, handler, lambda layout, outs: {0: 0} if layout.count else {})

    @functools.wraps(fun, updated=())
    def loss(*args: Any, **kwargs: Any) -> Any:
        return (fun if getattr(_local, "inside", False) else checked)(*args, **kwargs)

    return loss


class _Compiled:
    """A jitted function whose outermost calls are checked for NaNs that they make. It keeps its other attributes."""

    def __init__(self, jitted: Any, handler: Handler) -> None:
        from .._transforms.checked import checked

        def on_fault(report: Report) -> None:
            # Missing data that passes through, and a NaN that is returned on purpose, are not faults.
            if not any(finding.details.get("given") for finding in report.findings[:1]):
                handler(report)

        self._jitted, self._checked = jitted, checked(jitted, on_fault=on_fault, allow_inf=True)
        functools.update_wrapper(self, jitted, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from .._program import compat

        return (self._checked if compat.is_untransformed() else self._jitted)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_jitted"), name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> Any:
        return self._jitted.__reduce__()


def _replacement(original: Callable[..., Any], apply: Callable[[Any, Callable[..., Any]], Any]) -> Callable[..., Any]:
    """`apply` gets the user's function, and the original transform with its options."""

    @functools.wraps(original)
    def transform(*args: Any, **kwargs: Any) -> Any:
        if not _from_user():
            return original(*args, **kwargs)
        fun, *rest = args or [next((kwargs.pop(name) for name in ("fun", "f") if name in kwargs), None)]
        if fun is None:  # used as a decorator with options
            return lambda fun: apply(fun, lambda fun: original(fun, **kwargs))
        return (
            apply(fun, lambda fun: original(fun, *rest, **kwargs)) if callable(fun) else original(fun, *rest, **kwargs)
        )

    return transform


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, patch: Callable[[str], None]) -> None:
        self.patch, self.finding = patch, set()

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname not in _GRADIENTS or fullname in self.finding:
            return None
        self.finding.add(fullname)
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self.finding.discard(fullname)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                self.patch(fullname)

            spec.loader.exec_module = exec_module
        return spec


@contextlib.contextmanager
def patched(handler: Handler) -> Iterator[None]:
    """Replace the transforms of the libraries that are imported already, and of the others once they are."""
    originals: list[tuple[Any, str, Any]] = []

    def patch(name: str) -> None:
        from .._settings import settings

        module = sys.modules[name]
        appliers = dict.fromkeys(_GRADIENTS[name], lambda fun, transform: transform(_checked_loss(fun, handler)))
        appliers |= dict.fromkeys(_COMPILERS[name], lambda fun, transform: _Compiled(transform(fun), handler))
        for attribute, apply in appliers.items() if settings.enabled else ():
            originals.append((module, attribute, getattr(module, attribute)))
            setattr(module, attribute, _replacement(getattr(module, attribute), apply))

    finder = _AfterImport(patch)
    for name in filter(sys.modules.__contains__, _GRADIENTS):
        patch(name)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for module, attribute, original in originals:
            setattr(module, attribute, original)


def wait() -> None:
    """`gg.wait`, if any check has been made."""
    if delivery := sys.modules.get("gradguard._runtime.delivery"):
        delivery.wait()
