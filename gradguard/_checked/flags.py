"""`StepFlags`: what the device has found wrong with one step of a checked function."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._device.detect import NO_FLAGS, NonFiniteFlags
from .._device.tripwire import is_set
from .._jax.arrays import is_traced
from .._jax.tracing import is_staging
from .status import Status


class StepFlags(NamedTuple):
    """The outcomes of a step's tests, as a pytree of arrays. A test that wasn't made is None or empty.

    Attributes:
        outputs: Which outputs aren't finite.
        gradients: Which leaves have a gradient that isn't finite.
        loss: The loss, for the report.
        check: Whether a `gg.check` failed.
        wrong: Whether the gradient disagrees with finite differences.
        norms: The norm of each leaf's gradient, if `min_norm` or `max_norm` is given.
        small: For each leaf, whether that norm is at most `min_norm`.
        large: For each leaf, whether that norm is above `max_norm`.
        raises: Whether a library is about to raise an error. If this is given, nothing else is.
    """

    outputs: NonFiniteFlags = NO_FLAGS
    gradients: NonFiniteFlags = NO_FLAGS
    loss: Any = None
    check: Any = None
    wrong: Any = None
    norms: Sequence[Any] = ()
    small: Sequence[Any] = ()
    large: Sequence[Any] = ()
    raises: Any = None

    def any_set(self) -> Any:
        """Whether any test has failed. Flags that aren't traced are combined on the host, which compiles nothing."""
        flags = [self.outputs.any, self.gradients.any, self.check, self.wrong, *self.small, *self.large]
        flags = [flag for flag in flags if flag is not None and flag is not NO_FLAGS.any]
        if is_staging() or is_traced(flags):
            return functools.reduce(operator.or_, flags) if flags else jnp.zeros((), bool)
        return np.bool_(any(map(is_set, flags)))

    def as_status(self, output_names: list[str], leaf_names: list[str]) -> Status:
        passed = {name: ~flag for name, flag in zip([*output_names, *leaf_names], [*self.outputs, *self.gradients])}
        for flags in (self.small, self.large):
            passed |= {name: passed[name] & ~flag for name, flag in zip(leaf_names, flags)}
        passed |= {name: ~flag for name, flag in (("checks", self.check), ("verify", self.wrong)) if flag is not None}
        with jax.transfer_guard("allow"):  # the user's transfer guard is meant for their own arrays
            return Status(jnp.asarray(~self.any_set()), {name: jnp.asarray(x) for name, x in passed.items()})


def is_known_clear(flag: Any) -> bool:
    """Whether a flag is concrete and false, as in a healthy eager step. Such a step needs no tripwire."""
    return not is_traced([flag]) and not is_set(flag)
