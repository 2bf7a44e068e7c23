"""In IPython, a fault shows once, as its report."""

import pytest
from support import python, script

pytestmark = pytest.mark.slow

CELLS = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(colors="nocolor")
def cell(text):
    print("=====", flush=True)
    print("failed" if shell.run_cell(text, store_history=True).error_in_exec else "ran", flush=True)

cell("import sys; sys.stderr = sys.stdout; import jax, jax.numpy as jnp, gradguard as gg; from jax import grad")
cell("def loss(w):\\n    return jnp.sum(jnp.log(w))\\nbad = -jnp.ones(2)")
cell("gg.checked_grad(loss)(bad)")
cell("step = jax.jit(gg.checked_grad(loss)); step(bad);")
cell("for _ in range(100): step(bad).block_until_ready()")
cell("%load_ext gradguard")
cell("grad(loss)(bad)")
cell("jax.lax.scan(lambda w, _: (w - jax.grad(loss)(w), None), bad, length=3);")
cell("raise ValueError('of my own')")
cell("%unload_ext gradguard")
cell("grad(loss)(bad);")
"""


def test_cells(tmp_path):
    run = python(script(tmp_path, CELLS), IPYTHONDIR=str(tmp_path))
    _, _, _, eager, late, stopped, loading, unasked, in_loop, own, unloading, plain = run.stdout.split("=====\n")
    for shown in (eager, late, stopped, unasked, in_loop):
        assert shown.count("Cell In[2], line 2 in loss") == 1 and shown.count("The logarithm is finite only") == 1, (
            shown
        )
        assert "Traceback" not in shown and len(shown.splitlines()) < 25, shown
    assert all(shown.endswith("failed\n") for shown in (eager, stopped, unasked, own))
    assert "Traceback" in own and "of my own" in own
    assert loading == plain == "ran\n" and "2 calls were checked" in unloading
