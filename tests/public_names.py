"""Everything that a user can reach by a public name."""

import functools
import importlib.util
import inspect
from typing import Any, NamedTuple

import gradguard as gg

SUBMODULES = [name for name in ("extend", "sinks", "testing") if importlib.util.find_spec(f"gradguard.{name}")]


class Public(NamedTuple):
    """A function, a class, a method, or the function behind a property."""

    value: Any
    is_property: bool = False


def public_objects():
    """By the name that follows `gg.`, such as "guard", "Report.save" or "sinks.jsonl"."""
    exported = {name: getattr(gg, name) for name in gg.__all__}
    for prefix in SUBMODULES:
        module = getattr(gg, prefix)
        exported |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    objects = {}
    for name, value in exported.items():
        if inspect.isclass(value):
            objects[name] = Public(value)
            objects |= {f"{name}.{key}": member for key, member in _members(value)}
        elif inspect.isfunction(inspect.unwrap(value)):
            objects[name] = Public(value)
    return objects


def _members(cls):
    for name, member in vars(cls).items():
        if name.startswith("_"):
            continue
        if isinstance(member, property):
            yield name, Public(member.fget, is_property=True)
        elif isinstance(member, functools.cached_property):
            yield name, Public(member.func, is_property=True)
        elif isinstance(member, classmethod | staticmethod):
            yield name, Public(member.__func__)
        elif inspect.isfunction(member):
            yield name, Public(member)
