"""What logging costs code that isn't jitted as a whole, and what `gradguard run` costs a loop that may skip steps."""

import jax
import jax.numpy as jnp
from common import seconds, table
from jax import lax
from steps import Form, Loop, jitted, step_ratio
from workloads import WORKLOADS

import gradguard as gg
from gradguard._cli.patching import patch


def in_python(step):
    compiled = jitted(step)
    return lambda *args: compiled(*args)


def eager(step):
    return step


FORMS = {
    "`checked_value_and_grad`, with nothing jitted": (Form(gg.checked_value_and_grad, wrap=eager), Form(wrap=eager)),
    "`watch`, with nothing jitted": (Form(wrap=gg.watch), Form(wrap=eager)),
    "`watch` around a Python function that calls the jitted step": (
        Form(wrap=lambda step: gg.watch(in_python(step))),
        Form(wrap=in_python),
    ),
}


def skipping_loop():
    def step(w, _):
        grad = jax.grad(lambda w: jnp.sum(jnp.cos(w)))(w)
        return jnp.where(jnp.isfinite(grad).all(), w - 0.1 * grad, w), None

    run = jax.jit(lambda w: lax.scan(step, w, length=20_000)[0])
    return min(seconds(run, jnp.ones(8)) for _ in range(3)) / 20_000 * 1e6


loss, args = WORKLOADS["mlp"]()
rows = [[name, step_ratio(*(Loop(form, loss, args) for form in pair), seconds=6)] for name, pair in FORMS.items()]
table("An Adam step of the MLP, over the same without gradguard", ["", "mlp"], rows)
plain = skipping_loop()
with patch.patched(print):
    table("Microseconds for each step of a tiny scan that may skip it", ["plain", "run"], [[plain, skipping_loop()]])
