"""Gradients of generated losses, over sizes, dtypes, kinds of argument, options and transforms."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from .arguments import KINDS
from .blocks import BLOCKS, FAULTS, draw_fault, mean
from .forms import draw_form
from .observe import aliases, deleted
from .transforms import TRANSFORMS

# XLA and gradguard both change their method at 4,096 and at 32,768 entries.
SIZES = (0, 1, 3, 3, 8, 8, 100, 4095, 4096, 4097, 32767, 32768, 32769, 1_000_000)
DTYPES = ("float16", "bfloat16", "float32", "float32", "float32", "float64", "complex64", "complex128")


@dataclasses.dataclass(frozen=True)
class ArrayProgram:
    form: str
    policy: str
    fault: str | None
    size: int
    dtype: str
    weights: str  # what holds them
    blocks: list[str]
    arguments: list[str]
    by_keyword: bool
    closure: bool  # whether the loss closes over an array of the step around it
    with_value: bool
    options: dict
    transform: str
    stage: str
    donate: bool

    calls = 2

    @classmethod
    def draw(cls, rng):
        form, policy = draw_form(rng)
        size, dtype = rng.choice(SIZES), rng.choice(DTYPES)
        weights = rng.choice(["JAX", "JAX", "JAX", "NumPy"])
        if rng.random() < 0.1:
            size, dtype, weights = 1, "float32", rng.choice(["Python float", "weak"])
        transform = rng.choice(["nothing"] * 4 + list(TRANSFORMS))
        stage = rng.choice(["eager", "eager", "jit", "jit", "jit", "jit", "compiled", "eval_shape"])
        if form == "checked around jit" and stage == "compiled":
            stage = "jit"
        arguments = rng.sample(list(KINDS), rng.randint(0, 3))

        options = {"has_aux": rng.random() < 0.4, "argnums": rng.choice([0, 0, (0,), (0, 1), (1, 0)])}
        if dtype.startswith("complex") and rng.random() < 0.5:
            options["holomorphic"] = True
        elif transform == "nothing" and rng.random() < 0.3:
            options |= {"allow_int": True, "argnums": (0, 2)}

        computes = size > 0 and transform != "empty_vmap" and stage != "eval_shape"
        return cls(
            form=form,
            policy=policy,
            fault=draw_fault(rng) if computes and form != "stabilize" else None,
            size=size,
            dtype=dtype,
            weights=weights,
            blocks=rng.choices(list(BLOCKS), k=rng.randint(1, 3)),
            arguments=arguments,
            by_keyword=rng.random() < 0.3,
            closure=rng.random() < 0.3,
            with_value=rng.random() < 0.5,
            options=options,
            transform=transform,
            stage=stage,
            donate=stage in ("jit", "compiled") and "the weights again" not in arguments and rng.random() < 0.4,
        )

    def make_weights(self):
        if self.weights == "Python float":
            return 0.5
        if self.weights == "weak":
            return jnp.asarray(0.5)
        values = np.linspace(0.25, 1, self.size)
        if self.dtype.startswith("complex"):
            values = values + 0.25j
        values = values.astype(jnp.dtype(self.dtype))
        return values if self.weights == "NumPy" else jnp.array(values)

    def make_loss(self, count_trace, closed_over):
        def loss(w, scale, counts, *positional, **named):
            count_trace()
            h = start = jnp.ravel(w)
            for name, argument in zip(self.arguments, [*positional, *(named[key] for key in sorted(named))]):
                h = KINDS[name].use(h, argument)
            for name in self.blocks:
                h = BLOCKS[name](h)
            if self.closure:
                h = h * closed_over["factor"]
            value = mean(h * h) if self.options.get("holomorphic") else mean((h * h.conj()).real)
            value = value * (scale if self.options.get("holomorphic") else scale.real) * counts[0]
            if self.fault:
                value = value + FAULTS[self.fault](start)
            if not self.options["has_aux"]:
                return value
            aux = {"h": h, "counts": counts, "none": None}
            if self.transform not in ("jvp", "linearize", "grad"):  # those differentiate `aux` too
                aux["steep"] = jnp.sqrt(0 * value.real)  # its infinite slope must stay out of the gradient
            return value, aux

        return loss

    def make_step(self, form, count_trace):
        concrete = {name: KINDS[name].make(None) for name in self.arguments if KINDS[name].concrete}
        transform = jax.value_and_grad if self.with_value else jax.grad
        make_gradient = lambda closed_over: form.gradient(
            transform, self.make_loss(count_trace, closed_over), self.with_value, **self.options
        )
        made_once = make_gradient(None)

        def step(w, scale, counts, traceable):
            gradient = make_gradient({"factor": scale}) if self.closure else made_once
            values = [(concrete | traceable)[name] for name in self.arguments]
            if self.by_keyword:
                named = {f"argument{i}": value for i, value in enumerate(values)}
                return TRANSFORMS[self.transform](lambda w: gradient(w, scale, counts, **named), w)
            return TRANSFORMS[self.transform](lambda w: gradient(w, scale, counts, *values), w)

        return step

    def start(self, form, count_trace):
        def make_arguments():
            w = self.make_weights()
            traceable = {name: KINDS[name].make(w) for name in self.arguments if not KINDS[name].concrete}
            return w, jnp.array(0.75, self.dtype), jnp.arange(1, 3), traceable

        step = form.inside_jit(self.make_step(form, count_trace))
        if self.stage != "eager":
            step = jax.jit(step, donate_argnums=(0,) if self.donate else ())
        if self.stage == "compiled":
            step = step.lower(*make_arguments()).compile()
        step = form.around_jit(step)

        def call():
            args = make_arguments()
            out = jax.eval_shape(step, *args) if self.stage == "eval_shape" else step(*args)
            return {**out, "deleted": deleted(args), "aliases": aliases(out, args)}

        return call
