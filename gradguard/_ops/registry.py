"""The entries, and how the ones for an equation are found.

For `optax.cosine_similarity(a, b)` at a zero vector, the failing equation is a `sqrt` inside `jnp.linalg.norm`. Then
`matches` gives two entries, the more specific first:

    Match(norm's entry, name="norm", is_called_directly=False)
    Match(sqrt's entry, name="sqrt", is_called_directly=False)
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Primitive

from .._jax.custom_rules import is_implicit_solve
from .._jaxpr.identify.functions import FunctionId, aliases, library_calls, stack
from .._jaxpr.sites import CUSTOM, Site
from .._source import definitions, frames
from .._source.files import only_dispatches
from .operation import Key, MeasureResidual, Named, Operation, Trait

_UNKNOWN = Operation()

_primitives: dict[str, Operation] = {}
_functions: dict[FunctionId, Operation] = {}
_families: dict[str, dict[str | None, Operation]] = {}  # by name, and then by package


def register(key: Key, operation: Operation) -> None:
    """Add an entry. If there is one already, the fields that `operation` sets replace its own, and traits add up."""
    if isinstance(key, str | Primitive):
        name = key if isinstance(key, str) else key.name
        _primitives[name] = _merged(_primitives.get(name), operation)
    elif isinstance(key, Named):
        family = _families.setdefault(key.name, {})
        family[key.package] = _merged(family.get(key.package), operation)
    elif functions := definitions.entry_points(key):
        definitions.treat_as_library(key)
        for alias in set().union(*map(aliases, functions)):
            _functions[alias] = _merged(_functions.get(alias), operation)
    else:
        raise TypeError(
            f"Expected a JAX primitive or a function that is written in Python, but got {key!r}. "
            "For a class, pass the method, such as its __call__."
        )


def _merged(old: Operation | None, new: Operation) -> Operation:
    if old is None:
        return new
    changes = {name: value for name, value in vars(new).items() if value}
    changes["traits"] = old.traits | new.traits
    return dataclasses.replace(old, **changes)


def of_primitive(name: str) -> Operation:
    """A primitive's entry. That of one which nobody has registered is empty."""
    return _primitives.get(name, _UNKNOWN)


def has_trait(primitive: str, trait: Trait) -> bool:
    return trait in of_primitive(primitive).traits


def suspicion(primitive: str) -> int:
    """A rank for primitives with singular points. Of several in one expression, the one with the lowest is blamed."""
    if has_trait(primitive, Trait.FROM_A_LIBRARY):
        return -1
    return list(_primitives).index(primitive)


def _of_function(function: FunctionId) -> Operation | None:
    if function in _functions:
        return _functions[function]
    for package, operation in _families.get(function.name, {}).items():
        if package is None or function.is_from(package):
            return operation
    return None


class Match(NamedTuple):
    """An entry that applies to an equation.

    Attributes:
        name: That of the function or the primitive.
        is_called_directly: It is for the very function that the user's line calls.
    """

    operation: Operation
    name: str
    is_called_directly: bool = False


def matches(site: Site, calls: Sequence[FunctionId] | None = None) -> list[Match]:
    """The entries of the functions around an equation, outermost first, and last that of its primitive.

    `calls` stands in for the equation's own `library_calls`.
    """
    found, is_outermost = [], True
    for function in library_calls(site) if calls is None else calls:
        if operation := _of_function(function):
            found.append(Match(operation, function.name, is_outermost))
            is_outermost = False
        elif not only_dispatches(function.file) and not frames.is_decorator(function):
            is_outermost = False
    return [*found, Match(of_primitive(site.name), site.name)]


def for_gradient(site: Site) -> Operation:
    """The entry that says why an equation may pass no gradient: that of a function like `relu`, or its own."""
    *functions, primitive = matches(site)
    for operation, _, _ in functions:
        if operation.flat and (site.name in CUSTOM or site.name in operation.inner):
            return operation
    return primitive.operation


def of_callee(site: Site) -> Operation:
    """For a custom call, the entry of the very function that it calls."""
    callee = library_calls(site)[-1:]
    return (_of_function(callee[0]) if callee else None) or _UNKNOWN


def is_inside(site: Site, trait: Trait) -> bool:
    """Whether any function around an equation has a trait, even one that has called the user's own code."""
    entries = filter(None, map(_of_function, stack(site)))
    return any(trait in entry.traits for entry in entries)


def residual_of(site: Site) -> MeasureResidual | None:
    """The function that measures a solve's residual, if the equation is a whole solve and not one step of it."""
    if site.name in CUSTOM or is_implicit_solve(site.eqn):
        return next(filter(None, (match.operation.residual for match in reversed(matches(site)))), None)
    return of_primitive(site.name).residual


def called(site: Site) -> Operation:
    """The entry of the function that the user's line calls. It is empty if there is none."""
    outermost = matches(site)[0]
    return outermost.operation if outermost.is_called_directly else _UNKNOWN
