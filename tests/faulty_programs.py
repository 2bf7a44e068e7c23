"""Small faulty programs from a seed. Each patch that is offered for one is applied, and tried at other inputs.

The truth is the unpatched file, traced by JAX with 64-bit types on. Nothing of gradguard's has a part in it.

    cd tests && python -m faulty_programs 0 500
"""

import collections
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import gradguard as gg
from gradguard._jax.config import enable_x64

# An expression in `u`, and a value that breaks it: in some entries, or in a whole row.
ELEMENTWISE = {
    "jnp.sqrt(u)": 0,
    "u**0.5": 0,
    "jnp.sqrt(u**2)": 0,
    "jnp.sqrt(u) ** 3": 0,
    "jnp.where(u > 0, jnp.sqrt(u), u)": -1,
    "jnp.where(u > 0, u * jnp.log(u), 0)": 0,
    "u * jnp.log(u)": 0,
    "jnp.arccos(u)": 1,
    "jnp.arcsin(u) ** 2": 1,
    "jnp.arccosh(1 + u**2)": 0,
    "jnp.log(1 + jnp.exp(u))": 100,
    "jnp.log(1 - jax.nn.sigmoid(u))": 25,
    "1 / (1 + jnp.exp(-u))": -100,
    "jnp.log(jnp.cosh(u))": 95,
    "jnp.log(1 - jnp.tanh(u) ** 2)": 12,
    "jnp.log(jnp.exp(u) - 1)": 92,
    "jnp.log(jax.scipy.special.gamma(u))": 50,
    "jnp.log(jax.scipy.stats.norm.cdf(u))": -20,
    "jnp.sin(u) / u": 0,
    "u / (jnp.exp(u) - 1)": 0,
    "(1 - jnp.cos(u)) / u**2": 0,
    "jnp.log1p(u) / u": 0,
    "jnp.exp(u) / (2 + jnp.exp(u))": 90,
    "jnp.sqrt(u**2 + (2 * u) ** 2)": 0,
}
ROWWISE = {
    "jnp.linalg.norm(u, axis=-1, keepdims=True)": 0,
    "jnp.linalg.norm(u, axis=-1) ** 2": 0,
    "jnp.cos(jnp.linalg.norm(u, axis=-1))": 0,
    "jnp.sqrt(jnp.sum(u * u, -1, keepdims=True)) * u": 0,
    "u * jnp.sinc(jnp.linalg.norm(u, axis=-1, keepdims=True))": 0,
    "u / jnp.maximum(jnp.linalg.norm(u, axis=-1, keepdims=True), 1)": 0,
    "u.std(-1)": 2,
    "jnp.log(jnp.sum(jnp.exp(u), axis=-1))": 120,
    "jnp.log(jnp.sum(y**2 * jnp.exp(u), axis=-1))": -120,
    "jnp.log(jnp.mean(jnp.exp(u), axis=-1))": -120,
    "jnp.exp(u) / jnp.exp(u).sum(-1, keepdims=True)": 100,
    "jnp.log(jnp.prod(u, axis=-1))": 2.0**-50,
    "jnp.log(jax.scipy.special.softmax(u * jnp.arange(u.shape[-1])))": 70,
}
# How `u` comes from `x`, and the `x` that gives a value of `u`.
OPERANDS = {
    "x": lambda u: u,
    "(2 * x)": lambda u: u / 2,
    "(-x)": lambda u: -u,
    "counted(x)": lambda u: u,
    "jnp.maximum(x, -200)": lambda u: u,
}
LOSSES = ["jnp.sum(v)", "jnp.mean((v - t) ** 2)", "jnp.sum(t * v) + jnp.sum(x)", "jnp.sum(jnp.tanh(v / 50) * (1 + t))"]
HEAD = "import jax\nimport jax.numpy as jnp\n\ncalls = []\n\ndef counted(x):\n    calls.append(1)\n    return x\n\n"
TOLERANCE = 0.02


def program(random):
    """Its text, and arguments at which it fails."""
    pick = lambda options: list(options)[random.integers(len(options))]
    core, operand, loss = pick(ELEMENTWISE | ROWWISE), pick(OPERANDS), pick(LOSSES)
    if len(re.findall(r"\bu\b", core)) == 1 and random.random() < 0.6:
        lines = ["v = " + re.sub(r"\bu\b", operand, core)]
    else:
        lines = [f"u = {operand}", f"v = {core}"]
    text = HEAD + "def loss(x, y, t):\n" + "".join(f"    {line}\n" for line in [*lines, f"return {loss}"])

    u = random.uniform(0.2, 0.8, pick([(3,), (2, 3)]))
    if core in ROWWISE:
        u.reshape(-1, 3)[0] = ROWWISE[core]
    else:
        u.flat[: random.integers(1, 3)] = ELEMENTWISE[core]
    return text, [OPERANDS[operand](u), random.uniform(0.5, 1, u.shape), np.array(pick([0.0, 0.4]))]


def other_inputs(random, x, y, t):
    with_zeros = lambda a: np.where(random.random(a.shape) < 0.3, 0, a)
    for shape in (x.shape, x.shape, (2, 2, 3)):
        healthy = np.sign(x.flat[-1]) * random.uniform(0.1, 0.45, shape)
        yield healthy, with_zeros(random.uniform(0.5, 1, shape)) + (np.arange(3) == 0), np.array(random.normal())
        yield healthy.round(1), np.ones(shape), t
        yield 2 * random.normal(size=shape), random.normal(size=shape), t
    yield x, y, np.array(random.normal())
    for distance in (1e-2, -1e-2, 1e-3, -1e-4, 1e-5):
        yield x + distance * random.uniform(0.5, 1, x.shape), y, np.array(0.7)


class Version:
    """The file as it is now."""

    def __init__(self, path):
        self.names = runpy.run_path(str(path))
        self.loss = self.names["loss"]
        self._both = jax.jit(jax.value_and_grad(self.loss))

    def __call__(self, args, dtype=np.float32):
        """The loss, and then the gradient."""
        with enable_x64(dtype is np.float64):
            value, gradient = self._both(*(np.asarray(a, dtype) for a in args))
        assert value.dtype == dtype
        return np.append(value, gradient).astype(float)

    def count_calls(self, args):
        self.names["calls"].clear()
        jax.eval_shape(lambda *args: self.loss(*args), *map(np.float32, args))
        return len(self.names["calls"])


def error(found, true):
    """Of the loss or of the gradient. Entries of about 1 are added up in both, so below 1e-3 it counts as absolute."""
    parts = [(found[:1], true[:1]), (found[1:], true[1:])]
    return max(np.abs(a - b).max() / max(np.abs(b).max(), 1e-3) for a, b in parts)


def limit(old, args, direction):
    """The loss and gradient beside a singular point, and the gradient's slope. None unless the sides agree."""
    at = lambda step: old([args[0] + step * direction, *args[1:]], np.float64)
    (a, b), (c, d) = [at(-1e-3), at(-2e-3)], [at(1e-3), at(2e-3)]
    left, right = 3 * (a - b) + at(-3e-3), 3 * (c - d) + at(3e-3)
    if not error(left, right) < TOLERANCE / 10:
        return None, None
    slope = (4 * (c - a) / 2e-3 - (d - b) / 4e-3) / 3  # extrapolated, since a quartic has none at 0
    return (left + right) / 2, slope if error((d - c) / 1e-3, (a - b) / 1e-3) < TOLERANCE / 2 else None


def compare(old, new, args, random):
    args = [np.float32(a).astype(float) for a in args]
    was, found, true = old(args), new(args), old(args, np.float64)
    where = f"at {args}: {found=}, {was=}, {true=}"
    if np.isfinite(true).all():
        if not np.isfinite(found).all():
            assert not error(was, true) < TOLERANCE, f"a new fault {where}"
        elif np.isfinite(was).all():
            assert error(found, true) <= max(TOLERANCE, 2 * error(was, true)), f"less accurate {where}"
        elif error(found, true) > TOLERANCE:
            # Where float32 has rounded the operand onto a kink, any slope of it is a convention.
            is_kink = (
                np.isfinite(was[0]) and limit(old, [args[0].round(2), *args[1:]], np.ones(args[0].shape))[0] is None
            )
            assert is_kink, f"finite and wrong {where}"
    elif np.isfinite(found).all():
        direction = random.uniform(0.5, 1, args[0].shape)
        nearby = [old([args[0] + step * direction, *args[1:]], np.float64)[0] for step in (1e-6, -1e-6)]
        is_overflow = np.abs(args[0]).max() > 10
        assert np.isfinite([true[0], *nearby]).any() or is_overflow, f"finite outside the domain {where}"
        if (true := limit(old, args, direction)[0]) is not None:
            assert error(found, true) <= TOLERANCE, f"not the limit, {true}, {where}"


def compare_curvature(old, new, args, random):
    direction = random.uniform(0.5, 1, args[0].shape)
    if (true := limit(old, args, direction)[1]) is not None:
        x, *rest = map(jnp.float32, args)
        along = jax.jit(lambda x: jax.jvp(lambda x: jax.grad(new.loss)(x, *rest), [x], [np.float32(direction)])[1])
        found = np.append(true[0], along(x))
        assert not np.isfinite(found).all() or error(found, true) <= 2 * TOLERANCE, f"curvature {found=}, {true=}"


def check(seed, folder):
    """Raises if a patch does harm. Otherwise gives the change that was offered. `folder` is the working folder."""
    random = np.random.default_rng(seed)
    text, args = program(random)
    path = Path(folder, f"faulty_{seed}.py")
    path.write_text(text)
    old = Version(path)
    report = gg.explain(old.loss)(*map(jnp.float32, args))
    if not report.patch():
        return "no patch" if any(finding.kind == "nonfinite" for finding in report.findings) else "no fault"
    subprocess.run(["git", "apply"], input=report.patch(), text=True, check=True, cwd=folder)
    new = Version(path)
    try:
        assert np.isfinite(new(args)).all() and new.count_calls(args) == old.count_calls(args)
        with np.errstate(all="ignore"):
            for other in [args, *other_inputs(random, *args)]:
                compare(old, new, other, random)
            compare_curvature(old, new, args, random)
    except AssertionError as failure:
        raise AssertionError(f"seed {seed}: {failure}\n{text.removeprefix(HEAD)}{report.findings[0].fix}") from None
    return report.findings[0].details["proof"]["change"]


if __name__ == "__main__":
    os.chdir(folder := os.path.realpath(tempfile.mkdtemp()))
    counts = collections.Counter()
    for seed in range(*map(int, sys.argv[1:3])):
        try:
            counts[outcome := check(seed, folder)] += 1
        except AssertionError as failure:
            counts[outcome := "HARM"] += 1
            print(failure)
        print(seed, outcome, flush=True)
    print(dict(counts.most_common()))
    sys.exit(bool(counts["HARM"]))
