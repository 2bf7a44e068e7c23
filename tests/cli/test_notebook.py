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
cell('''if True:
    from gradguard._cli.patching.lagging import plans
    plans.expects_accelerator = lambda: True
    def run_down():
        step, w = jax.jit(lambda w: w - 1 + 0 * loss(w)), jnp.full(2, 19.5)
        for _ in range(21):
            w = step(w)
    run_down()''')
cell("run_down(); open(sys.argv[0] + '.saved', 'w')")
cell("raise ValueError('of my own')")
cell("%unload_ext gradguard")
cell("grad(loss)(bad);")
"""


def test_cells(tmp_path):
    run = python(script(tmp_path, CELLS), IPYTHONDIR=str(tmp_path))
    _, _, _, eager, late, stopped, loading, unasked, in_loop, *lagged, own, unloading, plain = run.stdout.split(
        "=====\n"
    )
    for shown in (eager, late, stopped, unasked, in_loop, *lagged):
        assert shown.count("Cell In[2], line 2 in loss") == 1 and shown.count("The logarithm is finite only") == 1, (
            shown
        )
        assert "Traceback" not in shown and len(shown.splitlines()) < 25, shown
    assert all(shown.endswith("failed\n") for shown in (eager, stopped, unasked, own, *lagged))
    assert not list(tmp_path.glob("*.saved"))
    assert "Traceback" in own and "of my own" in own
    assert loading == plain == "ran\n" and "44 calls were checked" in unloading
