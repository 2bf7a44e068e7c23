"""Runs a program under a form, and notes all that a user could notice."""

import contextlib
import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import gradguard as gg
from gradguard._jax.config import enable_x64, listening


@dataclasses.dataclass
class Array:
    """A copy of an array on the host, since the next step may donate the array itself."""

    kind: type
    dtype: object
    shape: tuple[int, ...]
    weak_type: bool
    sharding: object
    values: np.ndarray | None


@dataclasses.dataclass
class Call:
    out: dict
    traces: int  # how often the Python body of the loss has run so far
    compiled: list[str]  # in this call


@dataclasses.dataclass
class Observation:
    calls: list[Call] = dataclasses.field(default_factory=list)
    reports: list[gg.Report] = dataclasses.field(default_factory=list)
    warnings: set[str] = dataclasses.field(default_factory=set)


def deleted(tree):
    return [leaf.is_deleted() for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def aliases(out, args):
    """For each array in the result, whether it is one of the very objects that were passed in."""
    given = {id(leaf) for leaf in jax.tree.leaves(args)}
    return [id(leaf) in given for leaf in jax.tree.leaves(out["result"])]


def copy_to_host(leaf):
    if not isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return leaf
    values = None
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        values = np.array(jax.random.key_data(leaf))
    elif not isinstance(leaf, jax.ShapeDtypeStruct) and leaf.dtype != jax.dtypes.float0:
        values = np.array(leaf)
    weak_type, sharding = getattr(leaf, "weak_type", False), getattr(leaf, "sharding", None)
    kind = np.ndarray if isinstance(leaf, np.ndarray) else type(leaf)  # JAX has a private subclass
    return Array(kind, leaf.dtype, leaf.shape, weak_type, sharding, values)


@contextlib.contextmanager
def compilations():
    """A list that gains the name of each function that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details["fun_name"])

    with listening(listen):
        yield seen


def observe(program, form, calls):
    observation, traces = Observation(), []
    wide = program.dtype in ("float64", "complex128")
    with warnings.catch_warnings(record=True) as caught, enable_x64(wide), form.context():
        warnings.simplefilter("always")
        try:
            try:
                call = program.start(form, lambda: traces.append(None))
                for _ in range(calls):
                    with compilations() as compiled:
                        out = call()
                    observation.calls.append(Call(jax.tree.map(copy_to_host, out), len(traces), compiled))
            finally:
                gg.wait()
        except gg.GradientError as error:
            observation.reports.append(error.report)
    observation.reports += form.reports
    for warning in caught:
        if isinstance(warning.message, gg.GradientWarning) and warning.message.report is not None:
            observation.reports.append(warning.message.report)
        else:
            observation.warnings.add(f"{warning.category.__name__}: {warning.message}")
    return observation
