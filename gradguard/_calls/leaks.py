"""Tracing a function for a diagnosis, without leaving tracers in the user's objects.

    def loss(w):
        stream.key, key = jax.random.split(stream.key)

Traced, this would leave a tracer in `stream`, and the user's next step would fail on it. So the places that the
function can reach are noted first, and any that hold a new tracer afterwards get their old content back. Other changes
stay, since they may be another thread's.
"""

import collections
import contextlib
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.core

from .._process.code_switch import code_of
from .._source.files import USER, authorship
from .places import MAX_PLACES, NOT_SEARCHED, UNSET, MutablePlace, item, places, unwrapped


@contextlib.contextmanager
def leaving_no_tracer(roots: Sequence[Any]) -> Iterator[list[MutablePlace]]:
    """A context that ends by taking out any tracer that has been stored in what `roots` can reach.

    It gives a list, which then has the places that got their old content back.
    """
    noted, containers = _reachable(roots)
    sizes, restored = list(map(len, containers)), []
    try:
        yield restored
    finally:
        for place, before in noted:
            if (now := place.content()) is not before and before is not UNSET and _holds_tracer(now):
                place.set(before)
                restored.append(place)
        for container, size in zip(containers, sizes):
            added = range(size, len(container)) if isinstance(container, list) else list(container)[size:]
            for key in reversed(added):
                if _holds_tracer(container[key]):
                    del container[key]


def _reachable(roots: Sequence[Any]) -> tuple[list[tuple[MutablePlace, Any]], list[Any]]:
    """The nearest places with their contents, and the lists and dicts, to which more may be added."""
    noted, containers, seen, queue = [], [], set(), collections.deque(roots)
    while queue and len(noted) < MAX_PLACES:
        for holder in unwrapped(queue.popleft()):
            if id(holder) in seen or isinstance(holder, NOT_SEARCHED):
                continue
            seen.add(id(holder))
            if isinstance(holder, tuple):
                queue.extend(holder[:MAX_PLACES])
            elif isinstance(holder, types.FunctionType):
                queue.append(vars(holder).get("__wrapped__"))
            elif type(holder) in (list, dict):
                containers.append(holder)
            for place in itertools.islice(_with_globals(holder), MAX_PLACES):
                noted.append((place, content := place.content()))
                queue.append(content)
    return noted, containers


def _with_globals(holder: Any) -> Iterator[MutablePlace]:
    """The places in an object. For a function of the user's, the global variables that it names count too."""
    yield from places(holder, "")
    if isinstance(holder, types.FunctionType) and authorship(code_of(holder).co_filename) == USER:
        namespace = holder.__globals__
        yield from (item(name, namespace, name) for name in code_of(holder).co_names if name in namespace)


def _holds_tracer(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_tracer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, jax.core.Tracer)
