"""Which operations of a step make a NaN or an infinity: a quick way to tell whether two steps have the same fault.

A diagnosis takes seconds, and a run may fail thousands of times. This is the step once more, compiled once, with a flag
for each operation whose result is worse than its operands. For `sqrt(a) + log(b)` it gives the `sqrt` where `a` is
negative, and the `log` where `b` is.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._program.derivative import present
from .._program.devices import uncommitted
from .._program.finiteness import of_entries as grades
from .._program.finiteness import to_host, worst
from .._program.graph import is_inexact
from .._program.interpreter import Interpreter
from .._program.local import quiet_rule
from .._program.sites import MOVES, Site, bodies
from .invariants import is_check
from .replay import Replay, Subject, on_automatic_mesh

# These give finite results for finite operands, and no NaN for infinite ones.
_HARMLESS = (MOVES - {"convert_element_type", "gather"}) | {"abs", "max", "min", "neg", "select_n", "tanh", "logistic"}


def _is_watched(site: Site) -> bool:
    makes_floats = any(is_inexact(var.aval) for var in site.eqn.outvars)
    return is_check(site) or (makes_floats and site.name not in _HARMLESS and not bodies(site.eqn))


def _worst_of(values: Sequence[Any]) -> jax.Array:
    found = jnp.int8(0)
    for value in filter(is_inexact, values):
        found = jnp.maximum(found, jnp.max(grades(value, jnp), initial=0))
    return found


def _note(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    if is_check(site):
        count = site.eqn.params["count"]
        outs, guilty = args[: count + 1], jnp.any(args[count])
    else:
        outs = interpreter.default(site, args)
        guilty = _worst_of(outs) > _worst_of(args)
    interpreter.state[site.path] = interpreter.state[site.path] | guilty
    return outs


class Births:
    """Made from one step, and then called on any step of the same program."""

    def __init__(self, subject: Subject) -> None:
        keep_checks = lambda site: None if is_check(site) else quiet_rule(site)
        replay = Replay(subject, bool(subject.moving), quiet=keep_checks)
        self._constants = replay.values[: len(replay.values) - replay.given]
        interpreter = Interpreter(replay.jaxpr, lambda site: _note if _is_watched(site) else None)
        self._sites = sites = interpreter.sites

        def flags(*values: Any) -> jax.Array:
            interpreter.state = {site.path: jnp.zeros((), bool) for site in sites}
            interpreter(*values)
            state, interpreter.state = interpreter.state, {}
            return jnp.array([state[site.path] for site in sites], bool)

        self._flags = jax.jit(flags)

    def __call__(self, subject: Subject) -> Hashable:
        """The guilty operations, and the inputs that aren't finite."""
        given = [*subject.traced.values, *(present(subject.cotangents or ()) if subject.moving else ())]
        constants = map(uncommitted, self._constants)  # this step may be replayed elsewhere than the first
        flags = to_host(self._flags(*constants, *map(on_automatic_mesh, given)))
        guilty = frozenset((site.name, *site.frames) for site, flag in zip(self._sites, flags) if flag)
        return guilty, tuple(map(worst, given))


class BirthsCache:
    """An eager function is traced anew for each failing step. If that gives the same program, so is its `Births`."""

    def __init__(self) -> None:
        self._latest: tuple[object, Births] | None = None

    def of(self, subject: Subject) -> Births:
        gaps = None if subject.cotangents is None else [ct is None for ct in subject.cotangents]
        key = str(subject.traced.jaxpr), tuple(subject.moving), gaps, subject.mesh
        latest = self._latest
        if latest is None or latest[0] != key:
            latest = self._latest = key, Births(subject)
        return latest[1]
