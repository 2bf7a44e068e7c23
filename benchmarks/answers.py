"""Whether fixes, safe primitives, `stabilize` and the verifiers are right on this machine, with JAX's defaults.

Each case holds a matrix product or a scatter, which a GPU rounds otherwise than a CPU. `gpu.py` runs this file. A line
is printed as soon as its case is done, and the status is 1 if any is wrong.
"""

import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np

import gradguard as gg

RANDOM = np.random.default_rng(0)
X, W, TARGET = (np.float32(RANDOM.normal(size=(64, 64)) / 8) for _ in range(3))
SYMMETRIC = (TARGET + TARGET.T) / 2


def is_near(found, true):
    """To 1% of the norm, which leaves room for TF32 products."""
    return np.linalg.norm(np.asarray(found, float) - true) <= 0.01 * np.linalg.norm(true)


def a_masked_root_gets_a_patch():
    def loss(w):
        h = X @ w
        return jnp.sum(jnp.where(h > 0, jnp.sqrt(h + 0.01), 0.0))

    return bool(gg.explain(loss)(np.float32(np.eye(64))).patch())


def an_overflow_gets_a_patch():
    def loss(w):
        logits = 1000 * (X @ w)
        return jnp.mean(jnp.log(1 + jnp.exp(logits)))

    return bool(gg.explain(loss)(W).patch())


def safe_eigh_is_right_at_a_tie():
    def loss(a):
        w, v = gg.safe_eigh(a)
        return jnp.sum(TARGET * (v * jnp.exp(w) @ v.T))

    return is_near(jax.jit(jax.grad(loss))(jnp.eye(64)), np.e * SYMMETRIC)


def safe_svd_is_right_at_rank_one():
    def loss(a):
        u, s, vh = gg.safe_svd(a)
        return jnp.sum(TARGET * (u * s @ vh))

    return is_near(jax.jit(jax.grad(loss))(np.outer(X[0], X[1])), TARGET)


def stabilize_finds_a_limit():
    def loss(w):
        v = X @ w
        angle = jnp.linalg.norm(v, axis=-1, keepdims=True)
        return jnp.sum(TARGET * v / jnp.where(angle > 0, angle, 1) * jnp.sin(angle))

    return is_near(jax.jit(jax.grad(gg.stabilize(loss)))(0 * W), X.T @ TARGET)


def network_loss(w, activation=jnp.tanh):
    return jnp.mean((activation(X @ w) @ w - TARGET) ** 2)


def a_right_gradient_is_verified():
    return gg.explain(network_loss, verify=True)(W).ok


def a_wrong_rule_is_caught():
    activation = jax.custom_jvp(jnp.tanh)
    activation.defjvps(lambda tangent, y, x: 1.1 * (1 - y**2) * tangent)
    report = gg.explain(lambda w: network_loss(w, activation), verify=True)(W)
    return any(finding.kind == "wrong" for finding in report.findings)


def a_scatter_is_not_taken_for_faulty_hardware():
    tokens, reports = RANDOM.integers(0, 4, 4096), []

    @jax.jit
    def step(table, targets):
        loss, grad = jax.value_and_grad(lambda table: jnp.mean((table[tokens] - targets) ** 2))(table)
        return table - 0.1 * grad, loss

    watched, table = gg.watch(step, on_fault=reports.append), jnp.asarray(W)
    for i in range(12):
        targets = np.float32(RANDOM.normal(size=(4096, 64)))
        targets[0, 0] = np.nan if i == 6 else 0
        table, _ = watched(table, targets)
    gg.wait()
    return len(reports) == 1 and "hardware" not in str(reports[0])


CASES = [
    a_masked_root_gets_a_patch,
    an_overflow_gets_a_patch,
    safe_eigh_is_right_at_a_tie,
    safe_svd_is_right_at_rank_one,
    stabilize_finds_a_limit,
    a_right_gradient_is_verified,
    a_wrong_rule_is_caught,
    a_scatter_is_not_taken_for_faulty_hardware,
]


def holds(case):
    try:
        is_right = bool(case())
    except Exception:
        traceback.print_exc()
        is_right = False
    print(f"{'ok' if is_right else 'FAILED':6} {case.__name__}", flush=True)
    return is_right


sys.exit(sum(map(holds, CASES)) < len(CASES))
