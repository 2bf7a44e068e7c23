"""Whose code a source file is: the user's, an installed package's, or a framework's.

A report blames the innermost line that is the user's. A *framework* is JAX, gradguard, Python's standard library or a
well-known library such as Flax, and its lines are never blamed. Any other installed package may be the user's own
project, so its lines are blamed where the stack has no others.
"""

import functools
import os
import re
import sysconfig
from pathlib import Path

import jaxlib

from .._jax.source_files import is_jax, is_jax_dispatch
from .._report.installed import is_in_jax, recorded_package

_OWN = str(Path(__file__).resolve().parent.parent) + os.sep
_DEMO = os.path.join(_OWN, "_cli", "demo.py")
_SAFE = _OWN + "_safe" + os.sep
_JAXLIB = tuple(folder + os.sep for folder in jaxlib.__path__)
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]([^/\\]+)")
_FRAMEWORKS = frozenset(
    """jax jaxlib jaxtyping equinox flax haiku optax chex diffrax optimistix lineax numpyro numpy beartype
    torch typeguard pytest _pytest pluggy xdist execnet IPython ipykernel tornado traitlets""".split()
)
USER, INSTALLED, FRAMEWORK = range(3)


@functools.lru_cache(maxsize=4096)
def authorship(file: str) -> int:
    """`USER`, `INSTALLED` or `FRAMEWORK`."""
    if file == _DEMO:
        return USER
    if Path(file).parent.name == "bin" and Path(file).stem in ("pytest", "gradguard"):
        return FRAMEWORK
    if package := package_of(file):
        return FRAMEWORK if package in _FRAMEWORKS or package == "gradguard" else INSTALLED
    own = os.path.realpath(file).startswith(_OWN)
    return FRAMEWORK if own or file.startswith((_STDLIB, "<frozen")) else USER


@functools.lru_cache(maxsize=4096)
def package_of(file: str) -> str | None:
    """The installed package that a file is in, if any. JAX counts as one wherever it lies."""
    if package := _INSTALLED.search(file):
        return package[1]
    if file.startswith((_STDLIB, "<")):
        return None
    if file.startswith(_JAXLIB):
        return "jaxlib"
    return "jax" if is_in_jax(file) else recorded_package(file)


def is_builtin(file: str) -> bool:
    """Whether a file is part of JAX's core or of gradguard."""
    return is_jax(file) or file.startswith(_OWN)


def is_array_function(file: str) -> bool:
    """Whether a file is part of JAX's core or of the safe primitives."""
    return is_jax(file) or file.startswith(_SAFE)


def is_machinery(file: str) -> bool:
    """Whether a file is one of gradguard's that trace or run a user's program: any but those of the safe primitives."""
    return is_builtin(file) and not is_array_function(file)


def only_dispatches(file: str) -> bool:
    """Whether a file's functions pass a call on and compute nothing, as `jit`, an array's methods and `tree.map` do."""
    if is_jax(file):
        return is_jax_dispatch(file)
    return is_machinery(file) or (file.startswith(_STDLIB) and not package_of(file))


def is_framework(file: str) -> bool:
    return authorship(file) == FRAMEWORK


def only_relays(file: str) -> bool:
    """Whether a file is JAX's, or is `contextlib`, through which JAX's decorators call a function."""
    return package_of(file) == "jax" or file.startswith(_STDLIB + "contextlib")
