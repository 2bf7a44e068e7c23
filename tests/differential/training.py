"""A few train steps of Flax Linen, Flax NNX and Equinox models."""

import dataclasses
import importlib

import jax.numpy as jnp
import numpy as np
import optax

from .blocks import FAULTS, draw_fault
from .forms import draw_form

FEATURES = {
    "linen": ("batch norm", "dropout"),
    "nnx": ("batch norm", "dropout", "shared module", "shared variable", "sow", "returns the model"),
    "equinox": ("batch norm", "dropout", "jitted layer"),
}


@dataclasses.dataclass(frozen=True)
class TrainingProgram:
    form: str
    policy: str
    fault: str | None
    library: str
    features: list[str]
    width: int
    jit: bool
    donate: bool

    calls = 3  # a first step may change the types of the state, and then the second compiles too
    dtype = "float32"

    @classmethod
    def draw(cls, library, rng):
        form, policy = draw_form(rng)
        jit = rng.random() < 0.8
        return cls(
            form=form,
            policy=policy,
            fault=draw_fault(rng) if form != "stabilize" else None,
            library=library,
            features=[feature for feature in FEATURES[library] if rng.random() < 0.5],
            width=rng.choice([4, 4, 64]),
            jit=jit,
            donate=jit and rng.random() < 0.5,
        )

    def batch(self):
        return jnp.array(np.sin(np.arange(6 * self.width, dtype=np.float32)).reshape(6, self.width))

    def loss_of(self, y):
        loss = jnp.mean((y - 1) ** 2)
        return loss + FAULTS[self.fault](y) if self.fault else loss

    def compile(self, form, step, jit):
        step = form.inside_jit(step)
        return form.around_jit(jit(step) if self.jit else step)

    def start(self, form, count_trace):
        # Imported here, so that a library which doesn't support this JAX stops only its own family.
        return importlib.import_module(f"differential.train_{self.library}").start(self, form, count_trace)


def optimizer():
    """Adam would blow a rounding error in a gradient of zero up to a whole step."""
    return optax.sgd(0.1, momentum=0.9)
