"""The ways to put a check into a program. A program builds itself through a `Form`, so it is written only once."""

import contextlib

import jax.numpy as jnp

import gradguard as gg
from gradguard._cli.patching import patch


class Form:
    """The plain program. Each checked form overrides one method.

    Gradients and steps give a dict, with their `result` and with `ok`, which only `on_fault="status"` makes False.
    """

    policies = ("raise", "warn", "handler")

    def __init__(self, policy="raise"):
        self.policy, self.reports = policy, []
        self.on_fault = self.reports.append if policy == "handler" else policy

    def context(self):
        return contextlib.nullcontext()

    def loss(self, loss):
        return loss

    def gradient(self, transform, loss, with_value, **options):
        """`transform` is the library's own `grad`, or its `value_and_grad` if `with_value`."""
        gradient = transform(self.loss(loss), **options)
        return lambda *args, **kwargs: {"result": gradient(*args, **kwargs), "ok": jnp.bool_(True)}

    def inside_jit(self, step):
        return step

    def around_jit(self, step):
        return step

    def checked_step(self, step):
        checked = gg.checked(step, on_fault=self.on_fault)
        if self.policy != "status":
            return checked

        def step_with_status(*args, **kwargs):
            out, status = checked(*args, **kwargs)
            return {**out, "ok": status.ok}

        return step_with_status


class CheckedGrad(Form):
    policies = (*Form.policies, "status")

    def gradient(self, transform, loss, with_value, **options):
        transform = gg.checked_value_and_grad if with_value else gg.checked_grad
        checked = transform(loss, on_fault=self.on_fault, **options)

        def gradient(*args, **kwargs):
            if self.policy != "status":
                return {"result": checked(*args, **kwargs), "ok": jnp.bool_(True)}
            result, status = checked(*args, **kwargs)
            return {"result": result, "ok": status.ok}

        return gradient


class CheckedLoss(Form):
    def loss(self, loss):
        return gg.checked(loss, on_fault=self.on_fault)


class CheckedInsideJit(Form):
    policies = (*Form.policies, "status")

    def inside_jit(self, step):
        return self.checked_step(step)


class CheckedAroundJit(Form):
    policies = (*Form.policies, "status")

    def around_jit(self, step):
        return self.checked_step(step)


class Stabilized(Form):
    policies = ("raise",)

    def loss(self, loss):
        return gg.stabilize(loss)


class Run(Form):
    """The replacements of `gradguard run` and `pytest --gradguard`."""

    policies = ("raise",)

    def context(self):
        def stop(report):
            raise gg.GradientError(report)

        return patch.patched(stop)


FORMS = {
    "checked_grad": CheckedGrad,
    "checked loss": CheckedLoss,
    "checked inside jit": CheckedInsideJit,
    "checked around jit": CheckedAroundJit,
    "stabilize": Stabilized,
    "run": Run,
}


def draw_form(rng):
    """The name of a form and a policy. The gradient transforms have the most options, so they come twice as often."""
    name = rng.choice(["checked_grad", *FORMS])
    return name, rng.choice(FORMS[name].policies)
