"""Eager training loops whose Python code has side effects, which no check may repeat. Their faults only warn."""

import contextlib
import dataclasses
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import gradguard as gg
from gradguard._cli.patching import patch
from gradguard._cli.run import FaultHandler

FORMS = ("checked_grad", "checked loss", "checked step", "watch", "run", "verify", "caught")
PARTS = ("iterator", "random numbers", "custom_jvp", "custom_vjp", "branch", "inner jit")
FAULTS = (None, "batch", "slope", "harder data")
FAULTY_STEP = 18


@dataclasses.dataclass(frozen=True)
class Loop:
    form: str
    fault: str | None
    parts: tuple[str, ...]

    @classmethod
    def draw(cls, seed, rng):
        form, fault = FORMS[seed % len(FORMS)], FAULTS[(seed + seed // len(FORMS)) % len(FAULTS)]
        return cls(form, fault, tuple(part for part in PARTS if rng.random() < 0.5))

    @property
    def steps(self):
        if self.form == "watch":
            return range(36)  # enough for a rise of the loss to be looked into
        return range(FAULTY_STEP - 1, FAULTY_STEP + 2)

    def batch(self, index):
        x = 1 + np.sin(index + np.arange(8, dtype=np.float32)).reshape(4, 2) / 4
        if self.fault == "harder data":
            return x * (1 if index < FAULTY_STEP else 3)
        if self.fault and index == FAULTY_STEP:
            x[2] = np.nan if self.fault == "batch" else 0
        return x

    def loss(self, calls, rng):
        batches = map(self.batch, itertools.count(self.steps[0]))

        @jax.custom_jvp
        def squash(x):
            calls.append("squash")
            return jnp.tanh(x)

        @squash.defjvp
        def squash_jvp(primals, tangents):
            calls.append("squash_jvp")
            return (y := squash(*primals)), (1 - y**2) * tangents[0]

        @jax.custom_vjp
        def tap(x):
            calls.append("tap")
            return x

        tap.defvjp(lambda x: (tap(x), None), lambda _, g: calls.append(f"tap got {type(g).__name__}") or (g,))

        def loss(w, x):
            calls.append("loss")
            x = next(batches) if "iterator" in self.parts else x
            x = x * rng.uniform(0.9, 1.1, 2) if "random numbers" in self.parts else x
            w = squash(w) if "custom_jvp" in self.parts else w
            w = tap(w) if "custom_vjp" in self.parts else w
            w = 2 * w if "branch" in self.parts and w[0] > 0 else w
            norms = (jax.jit(_norms) if "inner jit" in self.parts else _norms)(w * x)
            return jnp.mean((norms - 0.5) ** 2)

        return loss

    def run(self, folder, is_checked):
        """All that the loop leaves behind, and the reports."""
        calls, rng, reports, form = [], np.random.default_rng(0), [], self.form if is_checked else None
        loss, faults = self.loss(calls, rng), FaultHandler(keep_going=True, save=lambda report: None)
        options = {"on_fault": "raise" if form == "caught" else reports.append}

        def step(w, x):
            if form in ("checked_grad", "verify", "caught"):
                value, grads = gg.checked_value_and_grad(loss, verify=form == "verify", **options)(w, x)
            else:
                value, grads = jax.value_and_grad(gg.checked(loss, **options) if form == "checked loss" else loss)(w, x)
            if self.form != "caught":
                with open(folder / "log.txt", "a") as log:
                    print(float(value), file=log)
            return w - 0.01 * grads, value

        wrap = {"checked step": gg.checked, "watch": gg.watch}.get(form)
        wrapped, w = wrap(step, **options) if wrap else step, jnp.array([0.5, 0.25])
        with patch.patched(faults) if form == "run" else contextlib.nullcontext(), warnings.catch_warnings():
            warnings.simplefilter("error", gg.GradientWarning)
            for index in self.steps:
                try:
                    new, _ = wrapped(w, self.batch(index))
                except gg.GradientError as error:
                    reports.append(error.report)
                    continue
                w = new if self.form != "caught" or jnp.isfinite(new).all() else w
            gg.wait()
        files = {path.name: path.read_text() for path in folder.iterdir()}
        left = {"calls": calls, "random state": rng.random(), "files": files, "w": np.asarray(w).tobytes()}
        return left, reports + faults.reports


def _norms(x):
    return jnp.linalg.norm(x, axis=1)  # culprit
