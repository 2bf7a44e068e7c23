"""A vmapped `cond` has the form by which `_check/vmapped_branches.py` finds the lanes that it discards."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from gradguard._jax.control_flow_names import BRANCHING_FUNCTIONS
from gradguard._jaxpr.identify.functions import is_inside
from gradguard._jaxpr.sites import all_sites

BRANCHINGS = {
    "cond": lambda x: lax.cond(x > 0, jnp.sin, jnp.cos, x),
    "switch": lambda x: lax.switch(x.astype(int), [jnp.sin, jnp.cos, jnp.exp], x),
    "jitted cond": jax.jit(lambda x: lax.cond(x > 0, jnp.sin, jnp.cos, x)),
}


def vmapped_sites(fun, name):
    jaxpr = jax.make_jaxpr(jax.vmap(fun))(jnp.ones(3)).jaxpr
    return [site for site in all_sites(jaxpr) if site.name == name]


@pytest.mark.parametrize("name", BRANCHINGS)
def test_the_selects_of_a_vmapped_cond_are_recognised(name):
    selects = vmapped_sites(BRANCHINGS[name], "select_n")
    assert selects and all(is_inside(site, "jax", *BRANCHING_FUNCTIONS) for site in selects)


def test_the_users_own_select_is_not():
    (select,) = vmapped_sites(lambda x: jnp.where(x > 0, x, 0), "select_n")
    assert not is_inside(select, "jax", *BRANCHING_FUNCTIONS)


def test_each_branch_gets_its_operand_through_a_select_with_stop_gradient():
    eqns = jax.make_jaxpr(jax.vmap(BRANCHINGS["cond"]))(jnp.ones(3)).eqns
    stopped = [(eqn.outvars[0], eqn.invars[0]) for eqn in eqns if eqn.primitive.name == "stop_gradient"]
    entries = [eqn for eqn in eqns if eqn.primitive.name == "select_n" and tuple(eqn.invars[1:]) in stopped]
    assert len(entries) == 2
