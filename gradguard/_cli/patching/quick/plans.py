"""What has to be known of a jitted function's program before its calls can be quick.

It is learned after a healthy call with the full check, when JAX has the jaxpr in its cache. So a quick call never
traces the user's function.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ...._calls.lru_cache import LruCache
from ...._calls.wrapping import is_jitted
from ...._checked.discarded.choices import Choices
from ...._checked.discarded.failure_tracker import FailureTracker
from ...._checked.discarded.fault_filter import GradientFilter, HealthyStepAlarm
from ...._checked.fast_path import OutputTest, donated_positions, output_test
from ...._checked.hooks import ChooseOutputs
from ...._device.tripwire import is_set
from ...._jax.call_context import CallContext, cache_context
from ...._jax.config import is_debugging
from ...._jax.patches.array_reads import host_view
from ...._jax.placement import expects_accelerator
from ...._jaxpr.observe import loop_depth
from ...._jaxpr.rewrite.side_effects import TRIPWIRE
from ...._jaxpr.sites import Site, all_sites
from ...._watch.history.fed_back import Reference, reference
from ...._watch.history.stored import host_bytes
from ..program import JittedCall
from ..wrappers import Function
from .witnesses import witnesses

WARM_UP = 16  # healthy calls in a row before a plan is made, which takes longer than a few quick calls would save
MAX_PLANS = 32  # for one function; a call with yet other shapes or static arguments gets the full check


@dataclasses.dataclass(eq=False)
class CallPlan:
    """How to make the quick calls of one compiled program.

    Attributes:
        plain: The jitted function.
        judged: Calls it with the full check.
        tree: The pytree structure of `(args, kwargs)`.
        donated: The positions of the donated leaves, which take `donated_bytes` in all.
        test: Which leaves of the result are tested.
        gradients: For each checked gradient in the program, whether the program can discard a step in which it fails.
        context: JAX's settings at the call.
        is_in_host_memory: Whether NumPy can read the tested leaves quickly, and where they are.
    """

    plain: Function
    judged: Function
    tree: Any
    donated: list[int]
    donated_bytes: int
    test: OutputTest
    gradients: dict[FailureTracker, bool]
    context: CallContext
    is_in_host_memory: bool

    def has_a_nan(self, results: list[Any]) -> bool:
        """Wait for a call's results, and test them. By then the call's callbacks have run too."""
        if not self.is_in_host_memory:
            return is_set(self.test.flag(results).block_until_ready())
        # This takes half as long as to start a second program. NumPy's maximum is NaN if any entry is.
        return any(math.isnan(np.maximum.reduce(host_view(results[i]), None)) for i in self.test.positions)


class _Signature(NamedTuple):
    """All that decides which program a call runs, except for the values of arguments that aren't arrays."""

    tree: Any
    types: tuple[Any, ...]
    context: Hashable


class _Variants:
    """The plans for one signature, by the values of the leaves that aren't arrays. None stands for "can't be quick".

    A Python number may be a static argument, or be traced as a step's index is. It counts as static until two calls
    that differ in it have run the same jaxpr.
    """

    def __init__(self, leaves: Sequence[Any]) -> None:
        self._static = [i for i, leaf in enumerate(leaves) if not isinstance(leaf, jax.Array | np.ndarray)]
        self._plans: LruCache[list[CallPlan | None]] = LruCache()
        self._by_program: dict[Hashable, tuple[dict[int, Any], CallPlan | None]] = {}  # with its first call's values

    def _values(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(leaves.__getitem__, self._static))

    def known(self, leaves: Sequence[Any]) -> list[CallPlan | None]:
        """A list with the plan for these leaves, which is empty if none has been learned."""
        try:
            return self._plans.get(self._values(leaves), list)
        except TypeError:  # a leaf can't be hashed
            return [None]

    def learn(self, leaves: Sequence[Any], program: Hashable, make_plan: Callable[[], CallPlan | None]) -> None:
        if program not in self._by_program:
            self._by_program[program] = {i: leaves[i] for i in self._static}, make_plan()
        values, plan = self._by_program[program]
        self._static = [i for i in self._static if leaves[i] is values[i] or leaves[i] == values[i]]
        self.known(leaves)[:] = [plan]


def _type_of(leaf: Any) -> Hashable:
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype
    return getattr(leaf, "aval", None) or type(leaf)


_aval_of = operator.attrgetter("aval")


class CallPlans:
    """The plans of one jitted function.

    Args:
        plain: The function.
        judged: Calls it with the full check.
        choose: Chooses the results that must hold no NaN.

    Attributes:
        passed_before: The leaves of the last call that had the full check. What is passed again isn't copied.
    """

    def __init__(self, plain: Function, judged: Function, choose: ChooseOutputs) -> None:
        self._plain, self._judged, self._choose = plain, judged, choose
        self._healthy_calls = self._learned = 0
        self._is_suited = is_jitted(plain)
        self._variants: LruCache[_Variants] = LruCache()
        self._latest: tuple[_Signature, _Variants] | None = None
        self.passed_before: list[Reference] = []

    @property
    def is_warm(self) -> bool:
        return self._is_suited and self._healthy_calls >= WARM_UP

    def find(self, leaves: list[Any], tree: Any) -> CallPlan | None:
        known = self._variants_of(leaves, tree).known(leaves)
        return known[0] if known else None

    def _variants_of(self, leaves: list[Any], tree: Any) -> _Variants:
        try:
            types = tuple(map(_aval_of, leaves))  # this runs for each leaf at each call
        except AttributeError:
            types = tuple(map(_type_of, leaves))
        signature, latest = _Signature(tree, types, cache_context()), self._latest
        # Comparing is quicker than hashing, since JAX gives a program's results the same `aval` objects every time.
        if latest is None or latest[0] != signature:
            latest = self._latest = signature, self._variants.get(signature, lambda: _Variants(leaves))
        return latest[1]

    def note(self, call: JittedCall, result: Any, is_healthy: bool) -> None:
        """Count a call that had the full check, and learn its plan once there have been enough healthy ones."""
        self._healthy_calls = self._healthy_calls + 1 if is_healthy and not is_debugging() else 0
        if not self.is_warm:
            return
        leaves, tree = jax.tree.flatten((call.args, call.kwargs))
        self.passed_before = [reference(leaf) for leaf in leaves if isinstance(leaf, jax.Array)]
        variants = self._variants_of(leaves, tree)
        if variants.known(leaves) or self._learned == MAX_PLANS:
            return
        self._learned += 1
        if call.taken_apart().structure.with_objects:  # a call changes NNX objects in place, so they can't be kept
            self._is_suited = False
            return
        try:
            variants.learn(leaves, call.identity, lambda: self._new_plan(call, result))
        except Exception:  # a plan only saves time, so it must not fail a call that has succeeded
            self._is_suited = False

    def _new_plan(self, call: JittedCall, result: Any) -> CallPlan | None:
        jaxpr, context = call.traced.jaxpr, CallContext.current()
        if context is None or jaxpr.effects or [site.name for site in Site.each(jaxpr)] != ["jit"]:
            return None
        if not all(map(_may_run_twice, all_sites(jaxpr))):
            return None
        leaves, tree = jax.tree.flatten((call.args, call.kwargs))
        donated = donated_positions(self._plain, call.args, call.kwargs)

        def choose_witnesses(layout: Any, outs: Sequence[Any]) -> Any:
            chosen = self._choose(layout, outs)
            return {i: chosen[i] for i in witnesses(call.choices.graph, chosen)}

        test = output_test(result, choose_witnesses)
        if donated is None or test is None or not test.positions:
            return None
        size, gradients = sum(host_bytes(leaves[i]) for i in donated), _gradients(call.choices)
        results = jax.tree.leaves(result)
        if expects_accelerator() and any(gradients.values()):
            return None  # only the results of a failed call tell whether it was discarded, and it may not fail twice
        is_on_host = all(_is_plain_for_numpy(results[i]) for i in test.positions)
        return CallPlan(self._plain, self._judged, tree, donated, size, test, gradients, context, is_on_host)


def _is_plain_for_numpy(array: jax.Array) -> bool:
    is_on_one_cpu = [device.platform for device in array.devices()] == ["cpu"]
    return array.dtype in (np.float32, np.float64) and array.size > 0 and is_on_one_cpu


def _may_run_twice(site: Site) -> bool:
    """False for an operation that must not run twice, or that the full check has to stop."""
    if site.name != TRIPWIRE:
        return "callback" not in site.name
    alarm = site.eqn.params["alarm"]
    is_ours = isinstance(alarm, HealthyStepAlarm) or (alarm.fault_filter and not alarm.has_user_check)
    return bool(is_ours) and not loop_depth(site)  # the full check stops a loop that keeps failing


def _gradients(choices: Choices) -> dict[FailureTracker, bool]:
    checked: dict[FailureTracker, list[int]] = {}
    for node in choices.graph.nodes:
        if node.name == TRIPWIRE and isinstance(found := node.site.eqn.params["alarm"].fault_filter, GradientFilter):
            checked.setdefault(found.tracker, []).extend(node.outs[:-1])
    return {tracker: bool(choices.decided_by(slots)) for tracker, slots in checked.items()}
