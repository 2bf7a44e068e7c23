"""The cost of a healthy step, over plain JAX, beside checkify and jax_debug_nans."""

import jax
from common import compile_ratio, table
from jax.experimental import checkify
from workloads import WORKLOADS, paired_ratio

import gradguard as gg

FORMS = {
    "`checked_value_and_grad`": gg.checked_value_and_grad,
    "`@checked`, then `jax.value_and_grad`": lambda loss: jax.value_and_grad(gg.checked(loss)),
    '`on_fault="status"`': lambda loss: gg.checked_value_and_grad(loss, on_fault="status"),
    "`checkify`, float checks": lambda loss: checkify.checkify(jax.value_and_grad(loss), checkify.float_checks),
}


def with_debug_nans(step):
    def call(*args):
        with jax.debug_nans(True):
            return step(*args)

    return call


rows = {name: [] for name in [*FORMS, "`checked` around the jitted step", "`jax_debug_nans`"]}
for workload in WORKLOADS.values():
    loss, args = workload()
    plain = jax.jit(jax.value_and_grad(loss))
    candidates = [jax.jit(form(loss)) for form in FORMS.values()] + [
        gg.checked(plain),
        with_debug_nans(jax.jit(jax.value_and_grad(loss))),
    ]
    ratios = [paired_ratio(candidate, plain, args, 3) for candidate in candidates]
    compiles = [
        compile_ratio(lambda f=form, fun=loss: f(fun), lambda fun=loss: jax.value_and_grad(fun), args, 3)
        for form in FORMS.values()
    ]
    for i, row in enumerate(rows.values()):
        row.append(f"{ratios[i]:.2f}" + (f" ({compiles[i]:.2f})" if i < len(compiles) else ""))
table(
    "Step time, and in brackets compile time, over plain JAX",
    ["", *WORKLOADS],
    [[name, *row] for name, row in rows.items()],
)
