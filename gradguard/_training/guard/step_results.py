"""Lists the arrays that an optimizer's step would leave behind. All must be finite for the guard to take it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from ..._report.evidence.guard import GRADS, PARAMS, STATE, UPDATES
from ..wrapping import floats, is_float, states_of

# Arrays of one shape, which are tested in one pass. Their names are those of a report: `grads['w']`, `updates['w']`,
# `state.inner[0].nu['w']`, and `params['w']` for a parameter once its update is added.
Group = dict[str, jax.Array]


def _named_floats(tree: Any, root: str) -> Group:
    return {root + keystr(path): jnp.asarray(x) for path, x in jax.tree.leaves_with_path(tree) if is_float(x)}


def _unless_it_was_infinite(new: jax.Array, old: Any) -> jax.Array:
    """`new`, with 0 wherever `old` wasn't finite either, so that those entries pass the check."""
    return jnp.where(jnp.isfinite(old), new, 0)


def _moved(params: Any, updates: Any) -> dict[str, Group]:
    """The parameters as `optax.apply_updates` would leave them, by the name of each one's update."""
    moved, known = {}, _named_floats(params, "")
    for path, update in _named_floats(updates, "").items():
        param = known.get(path)
        if param is None or param.shape != update.shape or jnp.iscomplexobj(param) != jnp.iscomplexobj(update):
            continue
        with jax.numpy_dtype_promotion("standard"):
            total = (param + update).astype(param.dtype)
        # A parameter may be infinite on purpose, as the logit of a forbidden transition is.
        moved[UPDATES + path] = {PARAMS + path: _unless_it_was_infinite(total, param)}
    return moved


def results_of_step(grads: Any, updates: Any, params: Any, new: Any, old: Any) -> list[Group]:
    """The arrays to test, for a step from the `old` state to the `new`. `params` may be None."""
    import optax

    structure, shapes = jax.tree.structure(grads), [x.shape for x in floats(grads)]

    def is_per_parameter(node: Any) -> bool:
        return jax.tree.structure(node) == structure and [x.shape for x in floats(node)] == shapes

    # One pass for each parameter covers its gradient, its update, its moments and its new value.
    columns: list[Group] = [{name: x} for name, x in _named_floats(grads, GRADS).items()]
    others: list[Group] = []

    def add(groups: list[Group], per_parameter: bool) -> None:
        if per_parameter:
            for column, group in zip(columns, groups):
                column.update(group)
        else:
            others.extend(groups)

    parts = zip(jax.tree.leaves_with_path(new, is_per_parameter), jax.tree.leaves(old, is_per_parameter))
    for (path, part), before in parts:
        per_parameter = is_per_parameter(part)
        earlier = [old_leaf for leaf, old_leaf in zip(jax.tree.leaves(part), jax.tree.leaves(before)) if is_float(leaf)]
        arrays = _named_floats(part, STATE + keystr(path))
        for name, old_leaf in zip(arrays, earlier):
            # A state may be infinite on purpose, as the best loss so far is at first. A moment never is, and
            # reading its old value would cost another pass over the memory.
            if not per_parameter or not arrays[name].ndim:
                arrays[name] = _unless_it_was_infinite(arrays[name], old_leaf)
        add([{name: x} for name, x in arrays.items()], per_parameter)

    moved = _moved(params, updates)
    with_new_params = [{name: x} | moved.get(name, {}) for name, x in _named_floats(updates, UPDATES).items()]
    add(with_new_params, is_per_parameter(updates))

    # `MultiSteps` accumulates a huge gradient without harm, and then overflows each time that it applies it, as Adam
    # squares it. So it has to be kept out now.
    for state in states_of(optax.MultiStepsState, new):
        for name, x in _named_floats(state.acc_grads, "the square of the accumulated gradient").items():
            others.append({name: jnp.square(x)})
    return [*others, *columns]
