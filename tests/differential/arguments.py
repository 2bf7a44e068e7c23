"""The kinds of argument that a loss takes beside its weights."""

import collections
import dataclasses
import enum
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Kind:
    """`make(w)` gives the argument, and `use(h, argument)` mixes it into the vector `h`.

    A concrete argument is one that `jit` can't take or would spoil, so the step closes over it.
    """

    make: Callable
    use: Callable
    concrete: bool = False


Term = enum.Enum("Term", "FIT PRIOR")
Pair = collections.namedtuple("Pair", "scale shift")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    scale: jax.Array
    name: str = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass
class Config:
    """Neither a pytree nor hashable."""

    scale: float


def times(h, factor):
    return h * jnp.asarray(factor).astype(h.dtype)


def noise(h, key):
    return times(h, jax.random.uniform(key, h.shape, minval=0.5))


def first_is_true(w):
    return np.array([True, False, False])


KINDS = {
    "Python float": Kind(lambda w: 0.75, lambda h, x: h * x),
    "Python int": Kind(lambda w: 2, lambda h, n: h / n),
    "Python bool": Kind(lambda w: True, lambda h, flag: jnp.where(flag, h, -h)),
    "Python count": Kind(lambda w: 2, lambda h, n: sum(h / n for _ in range(n)), concrete=True),
    "Python float in an if": Kind(lambda w: 0.5, lambda h, x: h * x if x > 0 else h, concrete=True),
    "NumPy scalar": Kind(lambda w: np.float32(0.75), times),
    "NumPy array": Kind(lambda w: np.linspace(0.5, 1, np.size(w)), times),
    "NumPy count": Kind(lambda w: np.int64(2), lambda h, n: sum(h / 2 for _ in range(n)), concrete=True),
    "NumPy mask": Kind(first_is_true, lambda h, mask: jnp.stack([h, h, -h])[mask][0], concrete=True),
    "NumPy arithmetic": Kind(lambda w: np.ones(2), lambda h, x: times(h, np.exp(-x).sum()), concrete=True),
    "NumPy strings": Kind(lambda w: np.array(["a", "b"]), lambda h, names: h / len(names), concrete=True),
    "known JAX count": Kind(lambda w: jnp.int32(2), lambda h, n: h / int(n), concrete=True),
    "weak array": Kind(lambda w: jnp.asarray(0.75), lambda h, x: h * x),
    "int array": Kind(lambda w: jnp.arange(np.size(w))[::-1], lambda h, order: h[order]),
    "int8 array": Kind(lambda w: jnp.ones(np.size(w), jnp.int8), times),
    "bool array": Kind(lambda w: jnp.arange(np.size(w)) % 3 < 2, lambda h, keep: jnp.where(keep, h, 0)),
    "infinite bound": Kind(lambda w: jnp.array(jnp.inf), lambda h, top: jnp.where(h.real < top, h, 0)),
    "unused NaN": Kind(lambda w: float("nan"), lambda h, _: h),
    "typed key": Kind(lambda w: jax.random.key(3), noise),
    "raw key": Kind(lambda w: jax.random.PRNGKey(3), noise),
    "empty array": Kind(lambda w: jnp.zeros((0, 2)), lambda h, empty: times(h, 1 + empty.sum())),
    "None": Kind(lambda w: None, lambda h, nothing: h if nothing is None else -h),
    "string": Kind(lambda w: "sin", lambda h, name: getattr(jnp, name)(h), concrete=True),
    "function": Kind(lambda w: jnp.sin, lambda h, function: function(h), concrete=True),
    "object": Kind(lambda w: Config(0.75), lambda h, config: h * config.scale, concrete=True),
    "enum keys": Kind(lambda w: {Term.FIT: 0.5, Term.PRIOR: 2.0}, lambda h, by: h * by[Term.FIT], concrete=True),
    "dict order": Kind(lambda w: {"z": 0.5, "a": 1.0}, lambda h, by: h * next(iter(by.values())), concrete=True),
    "namedtuple": Kind(lambda w: Pair(jnp.float32(0.5), 0.25), lambda h, pair: times(h, pair.scale) + pair.shift),
    "dataclass": Kind(lambda w: Batch(jnp.float32(0.5), "train"), lambda h, batch: times(h, batch.scale)),
    "the weights again": Kind(lambda w: w, lambda h, w: (h + w) / 2),
}
