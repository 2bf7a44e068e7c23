"""Each function of `jax.numpy`, `jax.scipy` and `jax.nn` that takes a vector gives JAX's own 64-bit result, widened.

There are over 300, which takes minutes. So pytest runs this file only if it is named, as `.ci/matrix` does.
"""

import contextlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from wide_functions import WIDE, both_ways, with_slope

pytestmark = pytest.mark.filterwarnings("ignore")
FURTHER_ARGUMENTS = (1.75, 2.5, 0.375)  # float32 holds them exactly
VECTOR = jax.ShapeDtypeStruct(WIDE.shape, np.float32)


def of_one_vector(fun):
    """With as many further arguments as it needs. None if it gives no float32 array."""
    for count in range(len(FURTHER_ARGUMENTS) + 1):
        bound = lambda x, count=count: fun(x, *FURTHER_ARGUMENTS[:count])
        with contextlib.suppress(Exception):  # a wrong guess at the arguments may raise anything
            return bound if jax.eval_shape(bound, VECTOR).dtype == np.float32 else None
    return None


def functions():
    for module in [jnp, special, jax.nn, *(each for _, each in inspect.getmembers(stats, inspect.ismodule))]:
        for name, fun in sorted(vars(module).items()):
            is_numerical = callable(fun) and not inspect.isclass(fun) and not name.startswith(("_", "save", "set_"))
            if is_numerical and (bound := of_one_vector(fun)):
                yield pytest.param(bound, id=f"{module.__name__}.{name}")


@pytest.mark.parametrize("fun", list(functions()))
def test_it_is_jaxs_number_or_not_finite(fun):
    try:
        program = jax.make_jaxpr(both := with_slope(fun))(VECTOR)
    except (NotImplementedError, TypeError, ValueError):  # it has no derivative in reverse mode
        program = jax.make_jaxpr(both := lambda x: [fun(x)])(VECTOR)
    x = np.clip(WIDE, -100, 100) if "while" in str(program) else WIDE  # some of JAX's own loops take x steps
    for found, true in zip(*both_ways(both, x), strict=True):
        compared = np.isfinite(found) & ~np.isnan(true)
        # A slope that was taken of the float32 algorithm is kept where that algorithm is this close.
        np.testing.assert_allclose(found[compared], true[compared], rtol=1e-5, atol=1e-300)
        assert compared.sum() >= np.isfinite(true).sum() / 2
