"""What a replay keeps in memory, and how much of the host's it may take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradguard._jaxpr.graph import Graph
from gradguard._process import memory
from gradguard._replay import tape


def chain(x):
    for i in range(40):
        x = jnp.sin(x) + i
    return x


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_a_tape_frees_large_values_and_gives_them_back(monkeypatch, fused):
    x = np.linspace(0, 1, 100, dtype=np.float32)
    graph = Graph(jax.make_jaxpr(chain)(x).jaxpr)
    whole = tape.Tape(tape.Plan(graph, graph.outputs, fused), [x])
    monkeypatch.setattr(tape, "SEGMENT_BYTES", x.nbytes)
    monkeypatch.setattr(tape, "LARGE_VALUE_BYTES", x.nbytes)
    lean = tape.Tape(tape.Plan(graph, graph.outputs, fused), [x])
    assert len(lean.plan.segments) == 40 and sum(np.size(value) == x.size for value in lean.kept.values()) <= 6
    for node in reversed(graph.nodes):
        np.testing.assert_allclose(lean.array(node.outs[0]), whole.array(node.outs[0]), rtol=1e-5)


def test_results_are_stored_as_they_are_complete():
    jaxpr = jax.make_jaxpr(lambda x: (x + 1, x, (x + 1) * 3))(np.float32([1, 2])).jaxpr
    graph = Graph(jaxpr)
    results = tape.Plan(graph, graph.outputs, fused=False).results([np.float16([1, 2])], store=lambda x: -np.asarray(x))
    assert [x.tolist() for x in results] == [[-2, -3], [-1, -2], [-6, -9]]
    assert {x.dtype for x in results} == {np.dtype(np.float32)}


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/job/task",
            {
                "job/memory.max": "3000",
                "job/memory.stat": "anon 1000\nfile 1900",
                "job/task/memory.max": "max",
                "job/task/memory.stat": "anon 5",
            },
        ),
        ("5:cpu:/\n4:memory:/hidden", {"memory/memory.limit_in_bytes": "3000", "memory/memory.stat": "total_rss 1000"}),
    ],
    ids=["version 2", "version 1"],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, own, files):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    assert memory.usable_bytes() == int(memory.USABLE_SHARE * 2000)
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "missing")
    assert memory.usable_bytes() > 10**7
