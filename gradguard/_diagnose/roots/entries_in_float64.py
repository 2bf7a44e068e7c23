"""The values that some entries inside a step have in 64 bits. Only the operations that lead up to them are run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..._jaxpr.observe import Observed, Observer, Visit
from ..._jaxpr.sites import Path, Site
from ..._replay.float64_run import Float64Run
from ..._replay.meshes import FlatFunction
from ..._replay.run import Run

_Numbers = dict[int, jax.Array]  # by the position of their entry


@dataclass(frozen=True)
class EntryPosition:
    """An entry of one of an equation's results, in one iteration of each loop around it."""

    site: Site
    result: int
    iterations: tuple[int, ...]
    element: tuple[int, ...]


def entries_in_64_bits(run: Run, entries: Sequence[EntryPosition]) -> list[float] | None:
    """None if the step can't be run in 64 bits. An entry that is never computed is NaN."""

    def with_entries_as_outputs(jaxpr: core.Jaxpr) -> FlatFunction:
        kept = _equations_leading_to(jaxpr, {entry.site.path[0] for entry in entries})
        shortened = jaxpr.replace(eqns=[jaxpr.eqns[i] for i in kept], outvars=[])
        reader = _EntryReader(entries, [(kept.index(each.site.path[0]), *each.site.path[1:]) for each in entries])

        def read(*values: Any) -> list[jax.Array]:
            numbers: _Numbers = {}
            for record in Observed(shortened, reader, inline=True).records(*values).values():
                numbers |= record
            # A `Float64Run` expects as many outputs as the program has, so each of them is the same array.
            return [jnp.stack([numbers[i] for i in range(len(entries))])] * len(jaxpr.outvars)

        return read

    outputs = Float64Run(run, with_entries_as_outputs, {entry.site.path for entry in entries}).outputs
    return next(iter(outputs.values())).tolist() if outputs else None


def _equations_leading_to(jaxpr: core.Jaxpr, targets: set[int]) -> list[int]:
    """The positions of some equations, and of all that they depend on."""
    kept, needed = [], set[core.Var]()
    for i in reversed(range(max(targets) + 1)):
        eqn = jaxpr.eqns[i]
        if i in targets or eqn.effects or not needed.isdisjoint(eqn.outvars):
            kept.append(i)
            needed.update(atom for atom in eqn.invars if isinstance(atom, core.Var))
    return kept[::-1]


class _EntryReader(Observer[_Numbers]):
    """Records some entries, whose sites have these `paths` in the program that it observes."""

    def __init__(self, entries: Sequence[EntryPosition], paths: Sequence[Path]) -> None:
        self._entries, self._paths = entries, paths

    def watches(self, site: Site) -> bool:
        return site.path in self._paths

    def start(self, site: Site) -> _Numbers:
        positions = [i for i, path in enumerate(self._paths) if path == site.path]
        return dict.fromkeys(positions, jnp.asarray(np.nan, float))

    def note(self, record: _Numbers, visit: Visit) -> _Numbers:
        noted = {}
        for i, before in record.items():
            entry, is_now = self._entries[i], jnp.bool_(True)
            for iteration, wanted in zip(visit.iterations, entry.iterations):
                is_now &= iteration == wanted
            value = jnp.asarray(visit.results[entry.result])[entry.element]
            noted[i] = jnp.where(is_now, value.astype(before.dtype), before)
        return noted
