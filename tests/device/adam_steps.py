"""Donated Adam steps on 48 MiB of parameters, to be compiled for H100s. `benchmarks/compiled.py` uses them too."""

import h100
import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradguard as gg
from gradguard._watch.history import flat, summaries
from gradguard._watch.history.holding import HoldingStep
from gradguard._watch.history.roles import RoleFinder, shapes_of

ADAM = optax.adam(1e-3)
LAYERS, WIDTH, BATCH = 12, 1024, 64
PARAMETER_MIB = LAYERS * WIDTH * WIDTH * 4 / 2**20


def loss(stack, x, check=lambda x: x):
    """Each layer's weights are gathered when they are needed, as in fully sharded data parallelism."""
    for w in stack:
        x = check(jnp.tanh(x @ jax.lax.with_sharding_constraint(w, jax.NamedSharding(h100.MESH, jax.P()))))
    return jnp.mean(x**2)


def with_checks(stack, x):
    return loss(stack, x, lambda x: gg.check_range(x, -1, 1))


def with_status(*args):
    (value, grads), status = gg.checked_value_and_grad(loss, on_fault="status")(*args)
    return (value, status.ok), grads


def discard(record):
    pass


PLAIN = jax.value_and_grad(loss)
# For each form: the value and gradient, and the optimizer.
PEERS = {
    "plain JAX": (PLAIN, ADAM),
    "`clip_by_global_norm`": (PLAIN, optax.chain(optax.clip_by_global_norm(1.0), ADAM)),
}
WITHOUT_CALLBACK = {
    '`on_fault="status"`': (with_status, ADAM),
    '`guard(on_fault="status")`': (PLAIN, gg.guard(ADAM, on_fault="status")),
}
WITH_CALLBACK = {
    "`checked_value_and_grad`": (gg.checked_value_and_grad(loss), ADAM),
    "`@checked` on the loss": (jax.value_and_grad(gg.checked(loss)), ADAM),
    "`verify=1000, max_norm=`": (gg.checked_value_and_grad(loss, verify=1000, max_norm=1e3), ADAM),
    "`check` in each layer": (jax.value_and_grad(with_checks), ADAM),
    "`guard(max_norm=, spike=)`": (PLAIN, gg.guard(ADAM, max_norm=1.0, spike=10)),
    "`monitor`": (PLAIN, gg.monitor(ADAM, discard)),
    "a check, a guard and a monitor": (gg.checked_value_and_grad(loss), gg.monitor(gg.guard(ADAM), discard)),
}
FORMS = PEERS | WITHOUT_CALLBACK | WITH_CALLBACK


def jitted_step(form, steps=None):
    """One step, or a `scan` over several, and its arguments. With more than one device, the parameters are sharded."""
    value_and_grad, optimizer = FORMS[form]

    def step(carry, x):
        stack, state = carry
        value, grads = value_and_grad(stack, x)
        updates, state = optimizer.update(grads, state, stack)
        return (optax.apply_updates(stack, updates), state), value

    stack = [jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.float32)] * LAYERS
    place = lambda x: h100.array(x.shape, x.dtype, ("data",) if x.ndim == 2 else ())
    carry = jax.tree.map(place, (stack, jax.eval_shape(optimizer.init, stack)))
    options = {"donate_argnums": 0, "out_shardings": (jax.tree.map(lambda x: x.sharding, carry), None)}
    if steps is None:
        return jax.jit(step, **options), carry, h100.array((BATCH, WIDTH), spec=("data",))
    loop = jax.jit(lambda carry, xs: jax.lax.scan(step, carry, xs), **options)
    return loop, carry, h100.array((steps, BATCH, WIDTH), spec=(None, "data"))


def cost(form, steps=None):
    return h100.cost(*jitted_step(form, steps))


def watched_cost():
    """A watch runs the plain step, and then a program that reads its results."""
    step, carry, x = jitted_step("plain JAX")
    costs = h100.cost(step, carry, x), h100.cost(summaries.measure, jax.tree.leaves(carry), [h100.array(())])
    return h100.Cost(sum(each.waits for each in costs), 0, max(each.scratch for each in costs), costs[1].text)


def holding_cost():
    """For a state that is too large for snapshots, it is one program, which holds the state after a fault."""
    step, carry, x = jitted_step("plain JAX")
    arguments, roles = flat.flatten(((carry, x), {})), RoleFinder(step)
    roles.guess(arguments, shapes_of(arguments.leaves), flat.flatten(jax.eval_shape(step, carry, x)))
    state = jax.tree.leaves(carry)
    holding = HoldingStep(
        flat.UserStep(step, loss=None, is_jitted=True), roles, np.zeros(len(state), np.int8), is_donating=True
    )
    return h100.cost(holding.program, roles.inputs(arguments), h100.array((), bool), state, [x])


WATCHED = {"`watch`": watched_cost, "`watch`, with no room for snapshots": holding_cost}
