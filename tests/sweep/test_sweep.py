import importlib

import jax.numpy as jnp
import numpy as np
import pytest
from support import blames

import gradguard as gg
from gradguard._jax.config import enable_x64


def lmtd(a, b):
    return (a - b) / jnp.log(a / b)  # culprit


def safe_lmtd(a, b):
    return gg.safe_where(jnp.abs(a - b) > 1e-2, lambda a, b: (a - b) / jnp.log(a / b), lambda a, b: (a + b) / 2, a, b)


def pole(x, at=1.0):
    return x / (x - at)  # culprit


def distance(p, q):
    return jnp.linalg.norm(p - q)  # culprit


BOX = (np.array([0.13, 0.21]), np.array([0.94, 0.77]))
SEARCHES = [
    (lmtd, safe_lmtd, {"a": (5.3, 60.1), "b": (11.7, 47.9)}, lambda a, b: a == b),
    (pole, lambda x: gg.safe_divide(x, x - 1), {"x": (0, 3)}, lambda x: x == 1),
    (lambda x: pole(x, 1.2345678), lambda x: x / (x + 1), {"x": (0, 3)}, lambda x: x == np.float32(1.2345678)),
    (
        distance,
        lambda p, q: gg.safe_norm(p - q),
        {"p": BOX, "q": (BOX[0] + 0.3, BOX[1] + 0.4)},
        lambda p, q: (p == q).all(),
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("fun", "safe", "ranges", "is_singular"), SEARCHES)
def test_the_search(fun, safe, ranges, is_singular):
    result = gg.sweep(fun, ranges=ranges)
    assert is_singular(**result.found) and blames(result.report.findings[0])
    assert gg.sweep(safe, ranges=ranges).found is None


def test_a_grid_in_chunks_is_classed_and_grouped_by_line(monkeypatch):
    monkeypatch.setattr(importlib.import_module("gradguard._sweep.sweep"), "CHUNK_BYTES", 1000)

    def fun(x, y):
        root = jnp.sqrt(x)
        return jnp.log(y) * jnp.maximum(2 - root, 0)

    result = gg.sweep(fun, grid={"x": [-1, -2, 1, 9], "y": [-1, 1e-9, 2]})
    assert result.counts == {"fine": 1, "non-finite": 8, "zero": 2, "large": 1}
    assert result.gradients["y"][2, 2] == 0.5
    assert [(f.operation, f.details["points"]) for f in result.report.findings if f.kind == "nonfinite"] == [
        ("jnp.sqrt", 6),
        ("jnp.log", 2),
    ]
    assert "non-finite" in str(result) and len(result.plot().axes[0].collections) == 4


def test_scenarios_and_samples():
    with enable_x64(True):
        result = gg.sweep(pole, scenarios={"near": {"x": 2}, "far": {"x": 3, "at": 0}}, fixed={"at": 1.0}, wrt="x")
    assert result.table().rows == [["near", 2, 1, "fine"], ["far", 1, 0, "zero"]]
    assert gg.sweep(pole, samples={"x": [2, 3]}, fixed={"at": 1}, wrt="at").norms.tolist() == [2, 0.75]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "exactly one"),
        ({"grid": {"x": np.arange(1e4), "at": np.arange(1e4)}}, "limited to"),
        ({"samples": {"x": [1], "at": [1, 2]}}, "same number"),
        ({"ranges": {"x": (3, 0)}}, "low <= high"),
        ({"grid": {"x": [1]}, "wrt": "y"}, "wrt must"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        gg.sweep(pole, **options)
