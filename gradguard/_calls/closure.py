"""Finding and replacing the tracers that a function reaches other than through its arguments.

Under `jit`, tracing finds them. Under an eager transformation the function is just called, so they have to be looked
for: here `w` is differentiated, and is no argument of the checked function.

    jax.grad(lambda w: gg.checked(lambda x: jnp.sqrt(w * x))(x))(w)

To check the gradient of `w`, the place that holds it is given an equal value that has passed through `intercept`, for
as long as the call lasts. Nothing is copied, so whatever else the function does to its surroundings still counts.

The same search finds the tracers that a traced function has left behind, such as the next key in a stream of keys.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core

from .places import MAX_PLACES, NOT_SEARCHED, UNSET, MutablePlace, places, unwrapped


def _is_no_tuple(value: Any) -> bool:
    return not isinstance(value, tuple)


class Closure:
    """The places, reachable from some objects, that hold a tracer.

    Attributes:
        names: One for each such tracer.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self._found: list[
            tuple[MutablePlace, list[int]]
        ] = []  # a tuple can't be changed, so its place stands for its parts

    @staticmethod
    def find(roots: dict[str, Any], is_wanted: Callable[[jax.core.Tracer], bool]) -> tuple["Closure", list[Any]]:
        """Search some named objects. Gives the places with a wanted tracer, and those tracers."""
        closure, tracers, seen = Closure(), [], set()
        queue = collections.deque(roots.items())

        def all_places() -> Iterator[MutablePlace]:
            while queue:
                name, value = queue.popleft()
                for holder in unwrapped(value):
                    if id(holder) not in seen and not isinstance(holder, NOT_SEARCHED):
                        seen.add(id(holder))
                        yield from places(holder, name)

        for place in itertools.islice(all_places(), MAX_PLACES):
            if (content := place.content()) is UNSET:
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

        def restore(place: MutablePlace, ours: Any, before: Any) -> None:
            if place.content() is ours:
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


def _put(place: MutablePlace, positions: Sequence[int], values: Iterator[Any]) -> None:
    """Replace the leaves at `positions` of the nested tuples in a place by the next `values`."""
    parts, treedef = jax.tree.flatten(place.get(), _is_no_tuple)
    for i in positions:
        parts[i] = next(values)
    place.set(treedef.unflatten(parts))
