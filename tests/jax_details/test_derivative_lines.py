"""JAX gives the equations of a derivative the traceback of the operation that is differentiated."""

import jax
import pytest
from jax import lax

from gradguard._jax.derivative_lines import have_same_origin
from gradguard._jaxpr.flat import lower, value_and_grads


@pytest.mark.parametrize(("operation", "slope"), [("sqrt", "div"), ("sin", "cos")])
def test_a_slope_has_the_traceback_of_its_operation_alone(operation, slope):
    closed = jax.make_jaxpr(lambda x: lax.sin(lax.sqrt(x)))(1.0)
    derivative = value_and_grads(lambda x: jax.core.eval_jaxpr(closed.jaxpr, closed.consts, x), [0])
    jaxpr, _ = lower(lambda x: jax.tree.leaves(derivative(x)), [1.0])
    eqns = {eqn.primitive.name: eqn for eqn in jaxpr.eqns}
    assert [name for name in ("sqrt", "sin") if have_same_origin(eqns[name], eqns[slope])] == [operation]
