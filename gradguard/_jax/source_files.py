"""Where JAX keeps its own functions.

A traceback or a jaxpr names a function only by its file, line and name. So to tell JAX's code from the user's, and one
part of JAX from another, gradguard has to know how JAX's private folders are laid out.
"""

import functools
import inspect
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_PRIVATE = JAX_FOLDER + "_"
_NUMERICAL_PACKAGES = frozenset({"lax", "nn", "numpy", "scipy", "third_party"})


def private_path(*parts: str) -> str:
    """The path of a file or folder in JAX's implementation."""
    return os.path.join(JAX_FOLDER, "_src", *parts)


_RANDOM = private_path("random")  # a file in older JAX, and a folder in newer
_CUSTOM_DERIVATIVES = private_path("custom_derivatives.py")


def is_jax(file: str) -> bool:
    """Whether a file is part of JAX's core. `jax.experimental` and `jax.example_libraries` count as libraries."""
    return file.startswith(_PRIVATE)


def is_random(file: str) -> bool:
    """Whether a file is part of `jax.random`."""
    return file.startswith(_RANDOM)


def is_jax_dispatch(file: str) -> bool:
    """Whether a file of JAX's core only passes calls on, as `jit`, an array's methods and `tree.map` do."""
    path = Path(file)
    return path.parent.name in ("_src", "interpreters") or path.name in ("array_methods.py", "ufunc_api.py")


def is_custom_derivatives(file: str) -> bool:
    """Whether a file is the one with `custom_jvp`, `custom_vjp` and `custom_gradient`."""
    return file == _CUSTOM_DERIVATIVES


def is_vmapped_function(code: types.CodeType) -> bool:
    """Whether this is the code of the function that `jax.vmap` returns."""
    return code.co_name == "vmap_f"


def numerical_functions_named(name: str) -> list[Callable[..., Any]]:
    """The functions of one name, public or private, behind `jax.numpy`, `jax.scipy`, `jax.nn` and `jax.lax`."""
    found = [vars(module).get(name) for module in _numerical_modules(len(sys.modules))]
    functions = [fun for fun in found if callable(fun) and inspect.isfunction(inspect.unwrap(fun))]
    return list({id(fun): fun for fun in functions}.values())


@functools.lru_cache(maxsize=1)
def _numerical_modules(imported: int) -> list[types.ModuleType]:
    """The number of `imported` modules is the cache's key, so that the list is made anew after any import."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax._") and module]
    return [module for module in modules if not _NUMERICAL_PACKAGES.isdisjoint(module.__name__.split("."))]
