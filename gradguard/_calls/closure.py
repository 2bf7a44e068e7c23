"""The values that a function reaches other than through its arguments.

Under `jit`, tracing finds them. Under an eager transformation the function is just called, so they have to be looked
for: here `w` is differentiated, and is no argument of the checked function.

    jax.grad(lambda w: gg.checked(lambda x: jnp.sqrt(w * x))(x))(w)

To watch the gradient of `w`, the place that holds it is given an equal value that has been through the check's gate,
for as long as the call lasts. Nothing is copied, so whatever else the function does to its surroundings still counts.

The same search finds the tracers that a traced function has left behind, such as the next key in a stream of keys.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np

from .._process.code_switch import code_of

# The search is breadth first, and ends here so that a function which can reach a whole data set stays cheap to call.
MAX_PLACES = 5000

NOT_SEARCHED = (type, types.ModuleType, jax.Array, np.ndarray, str, bytes, int, float)


class Place(NamedTuple):
    """Somewhere that holds a value, and can be given another."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def item(name: str, holder: Any, key: Any) -> Place:
    return Place(name, lambda: holder[key], functools.partial(holder.__setitem__, key))


def _slot(name: str, holder: Any, descriptor: Any) -> Place:
    return Place(name, lambda: descriptor.__get__(holder), functools.partial(descriptor.__set__, holder))


def places(holder: Any, name: str) -> Iterator[Place]:
    """The places directly within an object. None of the object's own code is run."""
    if type(holder) in (dict, collections.OrderedDict, collections.defaultdict):
        keys = list(itertools.islice(holder, MAX_PLACES))
        yield from (item(f"{name}[{key!r}]", holder, key) for key in keys)
    elif type(holder) is list:
        yield from (item(f"{name}[{i}]", holder, i) for i in range(len(holder)))
    elif isinstance(holder, types.FunctionType):
        for variable, cell in zip(code_of(holder).co_freevars, holder.__closure__ or ()):
            yield _slot(variable, cell, vars(types.CellType)["cell_contents"])
        yield _slot("defaults", holder, vars(types.FunctionType)["__defaults__"])
    elif isinstance(holder, functools.partial):
        bind = lambda args: holder.__setstate__((holder.func, args, holder.keywords, vars(holder)))  # pyright: ignore[reportAttributeAccessIssue]
        yield Place("args", lambda: holder.args, bind)
        yield from (item(key, holder.keywords, key) for key in holder.keywords)
    else:
        with contextlib.suppress(AttributeError):
            attributes = object.__getattribute__(holder, "__dict__")
            yield from (item(f"{name}.{key}", attributes, key) for key in list(attributes))
        for kind in type(holder).__mro__:
            if "__slots__" in vars(kind):
                slots = (pair for pair in vars(kind).items() if inspect.ismemberdescriptor(pair[1]))
                yield from (_slot(f"{name}.{key}", holder, descriptor) for key, descriptor in slots)


def unwrapped(value: Any) -> list[Any]:
    """A value, and what it calls if it is a method or a partial."""
    if isinstance(value, types.MethodType):
        return [value.__self__, *unwrapped(value.__func__)]
    if isinstance(value, functools.partial):
        return [value, *unwrapped(value.func)]
    return [value]


def _is_no_tuple(value: Any) -> bool:
    return not isinstance(value, tuple)


class Closure:
    """The places from which some objects can reach a tracer.

    Attributes:
        names: One for each such tracer.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self._found: list[tuple[Place, list[int]]] = []  # a tuple can't be changed, so its place stands for its parts

    @staticmethod
    def find(roots: dict[str, Any], is_wanted: Callable[[jax.core.Tracer], bool]) -> tuple["Closure", list[Any]]:
        """The closure of some named objects, and its tracers."""
        closure, tracers, seen = Closure(), [], set()
        queue = collections.deque(roots.items())

        def all_places() -> Iterator[Place]:
            while queue:
                name, value = queue.popleft()
                for holder in unwrapped(value):
                    if id(holder) not in seen and not isinstance(holder, NOT_SEARCHED):
                        seen.add(id(holder))
                        yield from places(holder, name)

        for place in itertools.islice(all_places(), MAX_PLACES):
            try:
                content = place.get()
            except (AttributeError, LookupError, ValueError):  # it is not assigned yet, or no longer
                continue
            positions = []
            for i, (path, part) in enumerate(jax.tree.leaves_with_path(content, _is_no_tuple)):
                name = place.name + jax.tree_util.keystr(path)
                if not isinstance(part, jax.core.Tracer):
                    queue.append((name, part))
                elif is_wanted(part) and isinstance(jax.typeof(part), jax.core.ShapedArray):
                    positions.append(i)
                    tracers.append(part)
                    closure.names.append(name)
            if positions:
                closure._found.append((place, positions))
        return closure, tracers

    @contextlib.contextmanager
    def holding(self, values: Sequence[Any]) -> Iterator[None]:
        """Put `values` in place of the tracers for a while. A place that the function itself assigns is left so."""
        remaining = iter(values)

        def restore(place: Place, ours: Any, before: Any) -> None:
            with contextlib.suppress(AttributeError, LookupError, ValueError):
                if place.get() is ours:
                    place.set(before)

        with contextlib.ExitStack() as stack:
            for place, positions in self._found:
                before = place.get()
                _put(place, positions, remaining)
                stack.callback(restore, place, place.get(), before)
            yield

    def assign(self, values: Sequence[Any]) -> None:
        """Put `values` in place of the tracers for good."""
        remaining = iter(values)
        for place, positions in self._found:
            _put(place, positions, remaining)


def _put(place: Place, positions: Sequence[int], values: Iterator[Any]) -> None:
    parts, treedef = jax.tree.flatten(place.get(), _is_no_tuple)
    for i in positions:
        parts[i] = next(values)
    place.set(treedef.unflatten(parts))


def constant_names(fun: Callable[..., Any], constants: Sequence[Any], known: Sequence[tuple[str, Any]]) -> list[Any]:
    """The name of each constant of a traced function, or None: from `known`, or a variable that the function names."""
    if not constants:
        return []
    candidates = [*known, *_named_by(inspect.unwrap(fun))]
    by_identity = {id(value): name for name, value in reversed(candidates)}

    def name_of(constant: Any) -> str | None:
        array = getattr(constant, "val", constant)  # JAX wraps NumPy arrays
        if name := by_identity.get(id(constant)) or by_identity.get(id(array)):
            return name
        return next(
            (name for name, value in candidates if isinstance(value, np.ndarray) and is_copy_of(value, array)), None
        )

    return [name_of(constant) for constant in constants]


def is_copy_of(given: Any, constant: Any) -> bool:
    """Whether a constant is a copy of a NumPy array or a Python float, perhaps narrowed from 64 bits."""
    if not all(isinstance(value, np.ndarray | np.generic | float) for value in (given, constant)):
        return False
    given, constant = np.asarray(given), np.asarray(constant)
    if (given.shape, given.dtype.kind) != (constant.shape, constant.dtype.kind):
        return False
    with np.errstate(all="ignore"):
        return given.astype(constant.dtype).tobytes() == constant.tobytes()


def _named_by(fun: Any) -> Iterator[tuple[str, Any]]:
    if not inspect.isfunction(fun):
        return
    scope = {name: fun.__globals__[name] for name in code_of(fun).co_names if name in fun.__globals__}
    for name, cell in zip(code_of(fun).co_freevars, fun.__closure__ or ()):
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            scope[name] = cell.cell_contents
    for root, value in scope.items():
        try:
            leaves = jax.tree.leaves_with_path(value, lambda node: isinstance(node, Iterator))  # or JAX would warn
        except (TypeError, ValueError):  # not a valid pytree, such as a dict whose keys can't be sorted
            continue
        yield from ((root + jax.tree_util.keystr(path), leaf) for path, leaf in leaves if hasattr(leaf, "dtype"))
