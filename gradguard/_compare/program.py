"""One side of a comparison: a traced call, run in its own dtypes and in 64 bits."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend import core

from .._calls.call import Call
from .._calls.derivative import Argnums
from .._calls.subject import Subject
from .._delivery.deadline import spanned_devices
from .._diagnose.entry_points import loss_subject
from .._float64.widen import wide_dtype, widened
from .._jax.arrays import is_ref, is_traced
from .._jax.config import allow_promotion, enable_x64
from .._jax.patches.cache_keys import float64_context, trial_context
from .._jax.tracing import is_staging
from .._jaxpr.compile.footprint import peak_bytes, room_on_host
from .._jaxpr.flat import lower
from .._jaxpr.interpreter import Choose, Interpreter, Rule, no_rule
from .._jaxpr.rewrite.open_kernels import has_kernels, with_kernels_opened
from .._jaxpr.rewrite.side_effects import NotReplayable
from .._jaxpr.sites import Site, all_sites
from .._process.memory import release_freed_memory
from .._replay.float64_run import float64_device, on_host
from .._replay.replay import Replay
from .._replay.runner import Runner
from .._verify.rounding import coarsest_rounding
from .summary import Summary, summarize

DRAW = "random_bits"  # the primitive from which JAX's samplers get their bits


def trace_subject(fun: Callable[..., Any], argnums: Argnums | None, has_aux: bool, args: Any, kwargs: Any) -> Subject:
    """Trace a loss or, if `argnums` is None, any function, with what it changes in its NNX arguments."""
    subject = None if is_staging() else _traced(fun, argnums, has_aux, args, kwargs)
    if subject is None or is_traced(subject.traced.values):
        raise TypeError("A comparison needs concrete arrays, so call it outside jit, vmap and grad.")
    return subject


def _traced(fun: Callable[..., Any], argnums: Argnums | None, has_aux: bool, args: Any, kwargs: Any) -> Subject:
    with float64_context(True):  # a jitted function that JAX has traced before has lost its constants' digits
        if argnums is not None:
            try:
                return loss_subject(fun, argnums, has_aux, args, kwargs, noting_changes=True)
            except TypeError as error:
                if str(error).startswith(("A gradient needs", "Gradient only defined")):
                    error.add_note("To compare functions that aren't losses, pass argnums=None.")
                raise
        traced = Call(fun, args, kwargs).noting_changes().trace_to_diagnose()
    return Subject(traced, mesh=jax.sharding.get_abstract_mesh())


def refuse_mutable_arrays(subject: Subject) -> None:
    if any(map(is_ref, subject.traced.values)):
        raise NotReplayable("the function uses a mutable array, which each run would change")


class Program:
    """A subject's results: its outputs, the NNX variables that it changes, and its gradients if it is differentiated.

    Args:
        before: Rules that change the function before it is differentiated.
        holds_draws: Let every random draw give the same bits, whatever its key.

    Attributes:
        positions: Where each result is among the replay's outputs.
        names: What the user calls each result.
        keys: Names by which two programs' results are paired. They don't depend on what the arguments are called.
    """

    def __init__(self, subject: Subject, before: Choose = no_rule, holds_draws: bool = False) -> None:
        self.subject, self._before, self._holds_draws = subject, before, holds_draws
        layout = subject.traced.layout
        outputs = [*range(layout.count), *(change.output for change in layout.changes)]
        first_gradient = len(subject.traced.jaxpr.outvars)
        self.positions = [*outputs, *range(first_gradient, first_gradient + len(subject.wrt))]
        self.names = [*map(layout.name, range(layout.count)), *(change.name for change in layout.changes)]
        self.keys = [*self.names[: layout.count], *_by_position(subject, self.names[layout.count :])]
        if subject.wrt:
            self.names[0] = self.keys[0] = "the loss"
            self.names += [f"the gradient of {leaf}" for leaf in subject.leaves]
            self.keys += [f"gradient {i}" for i in range(len(subject.wrt))]

    def is_gradient(self, result: int) -> bool:
        return result >= len(self.positions) - len(self.subject.wrt)

    @property
    def plain_results(self) -> dict[str, Any]:
        """The numbers and strings in the result that are Python's own, by name."""
        return self.subject.traced.layout.plain_leaves

    @cached_property
    def replay(self) -> Replay:
        return self._replay_with(_with_draws_held if self._holds_draws else None)

    def _replay_with(self, after: Callable[[core.Jaxpr], Callable[..., list[Any]]] | None) -> Replay:
        refuse_mutable_arrays(self.subject)
        # A backward kernel that JAX has cached from a plain `jax.grad` has lost its own lines.
        with trial_context("compare"):
            return Replay(self.subject, bool(self.subject.wrt), self._before, after)

    def with_draws_held(self) -> "Program | None":
        """None if a loop draws, since one that rejects samples would never end."""
        draws = [site for site in all_sites(self.replay.jaxpr) if site.name == DRAW]
        if self._holds_draws or any(outer.name == "while" for site in draws for outer in site.lineage):
            return None
        return Program(self.subject, self._before, holds_draws=True)

    def with_rules(self, before: Choose) -> "Program":
        return Program(self.subject, before, self._holds_draws)

    def for_subject(self, subject: Subject) -> "Program":
        """The same kind of program, for the same call once it has been `traced_again` with edits."""
        traced = dataclasses.replace(subject.traced, call=self.subject.traced.call)
        return Program(dataclasses.replace(subject, traced=traced), self._before, self._holds_draws)

    @cached_property
    def opened(self) -> Replay:
        """The replay, with the code of its Pallas kernels as ordinary operations."""
        if self._holds_draws or not has_kernels(self.replay.jaxpr):
            return self.replay
        return self._replay_with(with_kernels_opened)

    @cached_property
    def rounding(self) -> float:
        """The relative error of the program's coarsest operation."""
        return coarsest_rounding(self.opened.graph)

    @cached_property
    def arguments(self) -> list[Summary]:
        traced = self.subject.traced
        return list(map(summarize, traced.values[traced.closed :]))

    @cached_property
    def own(self) -> list[Summary]:
        """The results in the program's own dtypes, as `jit` computes them."""
        return list(map(summarize, Runner(self.replay.jaxpr, self.positions, compiled=True)(self.replay.values)))

    @cached_property
    def exact(self) -> list[Summary]:
        """The results with every operation, cast and constant in 64 bits."""
        return self.run_wide(self.wide_inputs())

    @cached_property
    def wide(self) -> tuple[core.Jaxpr, list[Any]]:
        """The 64-bit program, whose outputs are the results, and the constants that come before the replay's inputs."""
        return self.widen(inline=True)

    def widen(self, inline: bool) -> tuple[core.Jaxpr, list[Any]]:
        """With `inline`, all constants are at the top level. Without, each operation keeps its callers' lines."""
        replay = self.opened
        if spanned_devices(replay.values):
            raise NotReplayable("the arguments are spread over several processes. Compare in one process")
        if (needed := peak_bytes(replay.jaxpr, wide_dtype)) > (usable := room_on_host()):
            raise NotReplayable(
                f"in 64 bits a run would take {needed / 2**30:.1f} GiB, and {usable / 2**30:.1f} can be spared. "
                "Compare on a smaller batch, or with fewer layers"
            )
        if any(site.name == "while" for site in all_sites(replay.jaxpr)):
            _ = replay.iterations  # counted now, while the program's own types are in force

        def results(*values: Any) -> list[Any]:
            outs = widened(replay.jaxpr, exact_constants=True, inline=inline)(*values)
            return [outs[i] for i in self.positions]

        with self.in_64_bits():
            return lower(results, [jax.ShapeDtypeStruct(x.shape, wide_dtype(x.dtype)) for x in replay.input_shapes])

    def wide_inputs(self, constants: Sequence[Any] | None = None) -> list[Any]:
        """The inputs of the 64-bit program. They take twice the memory of the arguments, and so aren't kept."""
        constants = self.wide[1] if constants is None else constants
        with self.in_64_bits():
            return [*(on_host(x, widen=False) for x in constants), *map(on_host, self.opened.values)]

    @cached_property
    def _runner(self) -> Runner:
        return self.runner_for(self.wide[0])

    def runner_for(self, jaxpr: core.Jaxpr) -> Runner:
        """A runner of the 64-bit program, or of a changed one."""
        # A bounded loop that isn't compiled as a whole would be compiled again at every call.
        compiled = any(site.name == "while" for site in all_sites(jaxpr))
        with self.in_64_bits():
            return Runner(jaxpr, range(len(jaxpr.outvars)), compiled, original=self.opened)

    def run_wide(self, inputs: Sequence[Any], runner: Runner | None = None) -> list[Summary]:
        """Run the 64-bit program, or the changed one that `runner` has."""
        with self.in_64_bits():
            summaries = list(map(summarize, (runner or self._runner)(inputs)))
        release_freed_memory()
        return summaries

    def wide_results(self, inputs: Sequence[Any]) -> list[Any]:
        """The whole results of the 64-bit program."""
        with self.in_64_bits():
            return list(self._runner(inputs))

    @contextlib.contextmanager
    def in_64_bits(self) -> Iterator[None]:
        with jax.default_device(self._device), enable_x64(True), allow_promotion():
            yield

    @cached_property
    def _device(self) -> Any:
        return float64_device(self.opened.jaxpr)


def _by_position(subject: Subject, names: Sequence[str]) -> list[str]:
    """Names such as `model.layers[0]` as `argument 0.layers[0]`."""
    call = subject.traced.call
    assert call is not None
    root_of = lambda name: re.split(r"[.\[]", name)[0]
    owners = {root_of(leaf): owner for leaf, owner in zip(call.leaf_names, call.owners)}
    roots = list(map(root_of, names))
    return [f"argument {owners.get(root, root)}{name.removeprefix(root)}" for name, root in zip(names, roots)]


def held_bits(draw: Site) -> np.ndarray:
    """For a draw, the bits of a uniform number of 0.25, which every dtype holds, and which dropout keeps."""
    aval: Any = draw.eqn.outvars[0].aval
    return np.full(aval.shape, 1 << 8 * aval.dtype.itemsize - 2, aval.dtype)


def _with_draws_held(jaxpr: core.Jaxpr) -> Interpreter:
    held: Rule = lambda interpreter, site, keys: [held_bits(site)]
    return Interpreter(jaxpr, lambda site: held if site.name == DRAW else None)
