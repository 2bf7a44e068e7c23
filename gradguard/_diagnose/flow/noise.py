"""Random factors near 1. Terms that cancel fail to once they are multiplied by these, which shows their size."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._jaxpr.sites import Site

NOISE = 2.0**-6  # the smallest power of two that still shows in bfloat16, with its 8 bits
# A larger factor is computed by the program. As constants, those of the weights would be as large as the model.
MAX_CONSTANT_ENTRIES = 1 << 17


def noise_factors(site: Site, operands: Sequence[Any]) -> Iterator[Any]:
    """For each operand of an equation, a factor of about `1 ± NOISE` that differs between any two of its entries."""
    random = np.random.default_rng(site.path)
    for position, operand in enumerate(operands):
        # Opposite signs keep two equal terms from getting nearly the same noise.
        size = NOISE * (-1) ** position * random.uniform(0.5, 1)
        factor, is_large = 1 + size, jnp.size(operand) > MAX_CONSTANT_ENTRIES
        for trailing, length in enumerate(reversed(jnp.shape(operand))):
            along_axis = np.reshape(size * random.uniform(-1, 1, length) / 4, (length, *[1] * trailing))
            factor = factor + (jnp.asarray(along_axis, np.float32) if is_large else along_axis)
        yield factor
