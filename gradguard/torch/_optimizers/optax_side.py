"""An Optax optimizer, run in 64 bits and with its constants as the user wrote them."""

import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..._calls import flax_nnx
from ..._calls.derivative import DifferentiatedCall
from ..._compare.program import Program, trace_subject
from ..._float64.widen import wide_dtype
from ..._jax.arrays import is_key
from ..._jaxpr.sites import all_sites

_LIMITING = ("lt", "le", "gt", "ge", "min", "max", "clamp", "div")


class OptaxConstants(NamedTuple):
    """The scalars in an optimizer's update and in its first state. Its hyperparameters are among them.

    Attributes:
        limits: Those that may be the limit of a norm. In Adam's steps, a lower limit looks like a larger epsilon.
    """

    scalars: list[float]
    limits: list[float]


class WideOptax:
    """An optimizer for the differentiated arrays of a call. Its methods take and give those as lists."""

    def __init__(self, optimizer: Any, call: DifferentiatedCall) -> None:
        arrays = call.call.arrays
        weights = [jnp.asarray(arrays[k]) for k in call.chosen]
        # Masks and labels go by the tree that the user's training loop passes, so the optimizer must get the same one.
        numbers, tree = jax.tree.flatten(_with_nnx_states(call.tree([np.array(i) for i in range(len(weights))])))
        as_tree = lambda arrays: tree.unflatten([arrays[int(i)] for i in numbers])
        self._init = lambda weights: jax.tree.leaves(optimizer.init(as_tree(weights)))
        state, state_tree = jax.tree.flatten(optimizer.init(as_tree(weights)))
        state = list(map(jnp.asarray, state))
        self._state_dtypes = [wide_dtype(x.dtype) for x in state]
        self._first_values: list[Any] = []

        def update(gradients: list[Any], state: list[Any], weights: list[Any]) -> list[Any]:
            updates, new_state = optimizer.update(as_tree(gradients), state_tree.unflatten(state), as_tree(weights))
            by_number = dict(zip(map(int, numbers), tree.flatten_up_to(updates)))
            results = [*(by_number[i] for i in range(len(weights))), *jax.tree.leaves(new_state)]
            return list(map(jnp.asarray, results))

        try:
            self._update = Program(trace_subject(update, None, False, [weights, state, weights], {}))
        except TypeError as error:
            error.add_note("The Optax optimizer is called as update(gradients, state, params), with nothing further.")
            raise

    def init(self, weights: Sequence[np.ndarray]) -> list[Any]:
        """The first state. It is made from 64-bit weights, since `inject_hyperparams` rounds to their dtype."""
        with self._update.in_64_bits():
            state = self._init(list(map(jnp.asarray, weights)))
        state = [x if is_key(x) else np.asarray(x).astype(dtype) for x, dtype in zip(state, self._state_dtypes)]
        # An accumulator's first value may be a hyperparameter too.
        self._first_values = [x.flat[0] for x in state if not is_key(x) and x.size]
        return state

    def update(
        self, gradients: Sequence[np.ndarray], state: Sequence[Any], weights: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], list[Any]]:
        results = self._update.wide_results([*self._closed_over, *gradients, *state, *weights])
        return list(map(np.asarray, results[: len(weights)])), results[len(weights) :]

    @cached_property
    def _closed_over(self) -> list[Any]:
        """The inputs of the 64-bit program that come before its arguments."""
        traced = self._update.subject.traced
        return self._update.wide_inputs()[: traced.closed - len(traced.values)]

    @property
    def constants(self) -> OptaxConstants:
        def scalars(equations: Sequence[Any]) -> list[float]:
            literals = [atom.val for eqn in equations for atom in eqn.invars if isinstance(atom, core.Literal)]
            arrays = [np.asarray(x) for x in [*literals, *self._closed_over, *self._first_values] if not is_key(x)]
            return sorted({float(x) for x in arrays if not x.shape and x.dtype.kind not in "bc" and np.isfinite(x)})

        equations = [site.eqn for site in all_sites(self._update.wide[0])]
        return OptaxConstants(scalars(equations), scalars([x for x in equations if x.primitive.name in _LIMITING]))


def _with_nnx_states(tree: Any) -> Any:
    """A tree with the parameters of each NNX model in its place, as `nnx.Optimizer` passes them to Optax."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return tree
    is_object = lambda node: isinstance(node, flax_nnx.object_types())
    as_state = lambda node: nnx.state(node, nnx.Param) if isinstance(node, nnx.Pytree) else node
    return jax.tree.map(as_state, tree, is_leaf=is_object)
