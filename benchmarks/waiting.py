"""What a user waits for on a healthy program: `explain(verify=True)`, compiling under `stabilize`, and `gradguard run`.

The first two are CPU times, each in a process of its own, so that nothing is compiled yet.
"""

import statistics
import sys
import time

import jax
from common import apart, table
from steps import PLAIN, Form, Loop, step_ratio
from workloads import mlp, simulation, transformer

import gradguard as gg
from gradguard._cli.patching.patch import patched

REPEATS = 3
PROGRAMS = {"transformer": lambda: transformer(width=64, length=32), "simulation": simulation}


def cpu_seconds(fun):
    start = time.process_time()
    fun()
    return time.process_time() - start


def measure(program, what):
    loss, args = PROGRAMS[program]()
    jax.block_until_ready(args)
    compile_step = lambda loss: jax.jit(jax.value_and_grad(loss)).lower(*args).compile()

    def verify():
        assert not gg.explain(loss, verify=True)(*args).findings

    plain = cpu_seconds(lambda: compile_step(loss))
    return plain, cpu_seconds(verify if what == "verify" else lambda: compile_step(gg.stabilize(loss)))


def under_run():
    plain = Loop(PLAIN, *mlp())
    with patched(print):
        return step_ratio(Loop(Form(lambda loss: jax.value_and_grad(loss)), *mlp()), plain, seconds=10)


if sys.argv[1:]:
    print(*measure(*sys.argv[1:]))
else:
    rows = []
    for label, program, what in (
        ("`explain(verify=True)`", "transformer", "verify"),
        ("`explain(verify=True)`", "simulation", "verify"),
        ("compiling under `stabilize`", "transformer", "stabilize"),
    ):
        runs = [list(map(float, apart(__file__, program, what))) for _ in range(REPEATS)]
        medians = map(statistics.median, zip(*runs))
        rows.append([label, program, *medians, statistics.median(ours / plain for plain, ours in runs)])
    table("CPU time", ["", "program", "plain compile, s", "seconds", "ratio"], rows)
    print(f"\nThe MLP's donated Adam step under `gradguard run`, over plain JAX: {under_run():.2f}")
