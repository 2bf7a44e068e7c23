"""`gradguard audit` finds the train step of a script that doesn't know of it."""

import json
import sys
import textwrap
from types import SimpleNamespace

import jax
import pytest
from support import further, import_nnx, python, script

import gradguard as gg
from gradguard._audit.step import audit_step
from gradguard._cli import main

COMMON = """
import functools, sys
import jax, jax.numpy as jnp, numpy as np

def loss(w, x, key):
    return jnp.mean((x * jax.random.bernoulli(key, 0.8, x.shape) @ w - 1) ** 2)

def update(w, x, key):
    value, grad = jax.value_and_grad(loss)(w, x, key)
    return w - 0.1 * grad, value

w, key = jnp.array([0.5, -1.0]), jax.random.key(0)
xs = np.random.default_rng(0).normal(size=(20, 8, 2)).astype("float32")

def train(step, count=20):
    global w
    for i in range(count):
        w, value = step(w, xs[i], key)
        print("step", i, value)
"""


@pytest.fixture
def audit(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, on a script that starts with `COMMON`."""
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def run(text, *options):
        path, before = script(tmp_path, COMMON + textwrap.dedent(text)), (jax.jit, sys.gettrace())
        with pytest.raises(SystemExit) as leaving:
            main(["audit", *map(str, options), str(path)])
        assert (jax.jit, sys.gettrace()) == before
        out, err = capsys.readouterr()
        return SimpleNamespace(status=leaving.value.code, out=out, err=err)

    return run


@pytest.fixture
def audited(monkeypatch):
    """What the command asks to have audited. The checks themselves have their own tests, and don't run."""
    calls = []

    def audit_call(step, frozen, skip, repeated):
        first = step.traced.values[step.state[0].input].tolist()
        state, losses = [leaf.name for leaf in step.state], [each.name for each in step.losses]
        calls.append(SimpleNamespace(state=state, first=first, losses=losses, skip=skip, repeated=repeated))
        return gg.Report(checks=[gg.Outcome("loss_slope", "skipped" if "loss_slope" in skip else "passed")])

    monkeypatch.setattr(audit_step, "audit_call", audit_call)
    return calls


def test_a_key_that_never_changes_is_an_error(audit, tmp_path):
    options = ["--skip", "batch_split", "--skip", "loss_slope", "--json", tmp_path / "report.json"]
    run = audit("train(jax.jit(update, donate_argnums=0))", *options)
    assert run.status == 1 and "A PRNG key is reused" in run.err and "auditing update at script.py:8" in run.err
    report = gg.Report.from_json((tmp_path / "report.json").read_text())
    assert [check.status for check in report.checks] == ["skipped", "skipped", "skipped", "failed", "passed"]
    assert report.tables[-1].rows == [["update", "script.py:8", 12]]


FORMS = {
    "plain": "train(update)",
    "gradient and update": """
        gradient = jax.jit(jax.value_and_grad(loss))
        apply = jax.jit(lambda w, grad: w - 0.1 * grad, donate_argnums=0)
        def update(w, x, key):
            value, grad = gradient(w, x, key)
            return apply(w, grad), float(value)
        train(update)
    """,
    "ahead of time": """
        @functools.partial(jax.jit, static_argnums=1, donate_argnums=0)
        def update(w, rate, x, key):
            return w - rate * jax.grad(loss)(w, x, key), 0.0
        train(update.lower(w, 0.1, xs[0], key).compile())
    """,
    "jitted epoch": "jax.jit(lambda w: jax.lax.scan(lambda w, x: update(w, x, key), w, xs))(w)",
}
FURTHER_FORMS = {
    "jitted at each step": "train(lambda *args: jax.jit(update)(*args))",
    "inside a wrapper": "step = jax.jit(update); train(lambda w, x, key: step(w, 2 * x, key))",
    "traced first": "train(jax.jit(update).trace(w, xs[0], key).lower().compile())",
    "pmap": """
        step = jax.pmap(update, in_axes=(None, 0, None), out_axes=(None, 0))
        train(lambda w, x, key: step(w, x[None], key))
    """,
    "pmap ahead of time": """
        step = jax.pmap(update, in_axes=(None, 0, None), out_axes=(None, 0)).lower(w, xs[:1], key).compile()
        train(lambda w, x, key: step(w, x[None], key))
    """,
    "shard_map": """
        mesh, P = jax.sharding.Mesh(jax.devices()[:1], "i"), jax.sharding.PartitionSpec
        train(jax.jit(jax.shard_map(update, mesh=mesh, in_specs=P(), out_specs=P())))
    """,
    "shard_map without jit": """
        mesh, P = jax.sharding.Mesh(jax.devices()[:1], "i"), jax.sharding.PartitionSpec
        train(jax.shard_map(update, mesh=mesh, in_specs=P(), out_specs=P()))
    """,
    "scan": "jax.lax.scan(lambda w, x: update(w, x, key), w, xs)",
    "fori_loop": "jax.lax.fori_loop(0, 20, lambda i, w: update(w, xs[0], key)[0], w)",
    "equinox": "import equinox as eqx; train(eqx.filter_jit(update))",
    "equinox ahead of time": "import equinox as eqx; train(eqx.filter_jit(update).lower(w, xs[0], key).compile())",
    "evaluated first": """
        @functools.partial(jax.jit, static_argnames="learn")
        def update(w, x, key, learn):
            return (w - 0.1 * jax.grad(loss)(w, x, key), 0.0) if learn else loss(w, x, key)
        update(w, xs[0], key, learn=False)
        train(functools.partial(update, learn=True))
    """,
    "microbatches": """
        @jax.jit
        def update(w, x, key):
            add = lambda total, part: (total + jax.grad(loss)(w, part, key), None)
            return w - 0.1 * jax.lax.scan(add, jnp.zeros(2), x.reshape(2, 4, 2))[0], 0.0
        train(update)
    """,
    "an attack in a loop": """
        @jax.jit
        def update(w, x, key):
            x = jax.lax.fori_loop(0, 3, lambda _, x: x + 0.01 * jax.grad(loss, 1)(w, x, key), x)
            return w - 0.1 * jax.grad(loss)(w, x, key), 0.0
        train(update)
    """,
}


@pytest.mark.parametrize("form", [*FORMS, *map(further, FURTHER_FORMS)])
def test_the_step_is_found_with_its_first_arguments(audit, audited, form):
    run = audit((FORMS | FURTHER_FORMS)[form])
    assert run.status == 0 and "auditing update at" in run.err and "step 11" not in run.out
    assert [(each.state, each.first, each.repeated) for each in audited] == [(["w"], [0.5, -1.0], ["key"])]


@pytest.mark.matrix
@pytest.mark.parametrize("transform", ["nnx.jit", ""])
def test_a_step_that_changes_nnx_objects(audit, audited, transform):
    import_nnx()
    text = f"""
        from flax import nnx
        def step(model, x):
            grads = nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model)
            nnx.update(model, jax.tree.map(lambda p, g: p - g, nnx.state(model), grads))
        step, model = {transform}(step), nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        for x in xs:
            step(model, x)
    """
    assert audit(text).status == 0
    assert audited[0].first == [0.0]  # the bias, before the first call has changed it


def test_the_script_runs_as_it_would_up_to_the_end(audit, audited, capsys):
    text = """
step = jax.jit(lambda *args: print("traced") or update(*args), donate_argnums=0)
for i in range(4):
    w, value = step(w, xs[i], jax.random.key(i))
    print(value)
"""
    exec(COMMON + text, {})
    plain = capsys.readouterr().out.splitlines()
    assert audit(text).out.splitlines() == plain[:3]


def test_two_steps_are_both_audited_and_nothing_else_is(audit, audited):
    text = """
        init, evaluate = jax.jit(lambda w: 2 * w), jax.jit(loss)
        gradient = jax.jit(jax.grad(loss))
        critic, generator = jax.jit(update), jax.jit(lambda v, x, key: update(v, x, key))
        v = init(w)
        for i, x in enumerate(xs):
            evaluate(w, x, key), gradient(w, x, key)
            for j in range(5):
                w, _ = critic(w, x, jax.random.key(j))
            v, _ = generator(v, x, key)
    """
    assert audit(text).status == 0
    assert [(each.state, each.repeated) for each in audited] == [(["w"], []), (["v"], ["key"])]


@pytest.mark.parametrize("step", ["update", further("jax.jit(update, donate_argnums=0)")])
def test_a_step_that_is_called_once(audit, audited, step):
    assert audit(f"train({step}, 1)").status == 0
    assert [(each.first, each.repeated) for each in audited] == [([0.5, -1.0], [])]


@pytest.mark.parametrize(
    "warm_up", ["for _ in range(20): step(w, xs[0], key)", further("for _ in range(5): w, _ = step(w, xs[0], key)")]
)
def test_a_warm_up_with_one_key_is_no_reuse(audit, audited, warm_up):
    text = f"""
        step = jax.jit(update)
        {warm_up}
        for seed in range(20):
            w, _ = step(w, xs[0], jax.random.key(seed))
    """
    assert audit(text).status == 0 and audited[0].repeated == []


@pytest.mark.parametrize("target, state, repeated", [("_", ["w"], ["key"]), further("key", ["w", "key"], [])])
def test_a_returned_key_is_state_only_if_it_is_passed_back(audit, audited, target, state, repeated):
    text = f"""
        @jax.jit
        def step(w, x, key):
            key, part = jax.random.split(key)
            return *update(w, x, part), key
        for x in xs:
            w, value, {target} = step(w, x, key)
    """
    assert audit(text).status == 0 and (audited[0].state, audited[0].repeated) == (state, repeated)


def test_a_vmap_of_a_step(audit, audited):
    text = "w = w[None]; step = jax.jit(update); train(jax.vmap(step, (0, None, None)))"
    run = audit(text)
    assert run.status == 0 and "auditing update at" in run.err and audited[0].first == [[0.5, -1.0]]


SPLIT_STEP = """
    gradient = jax.jit(jax.value_and_grad(loss))
    @functools.partial(jax.jit, donate_argnums=0)
    def apply(state, grad):
        return dict(w=state["w"] - 0.1 * grad, count=state["count"] + 1)
    def epoch(state):
        for i, x in enumerate(xs):
            value, grad = gradient(state["w"], x, key=jax.random.key({seed}))
            state = apply(state, grad)
            print("step", i)
        return state
    epoch(dict(w=w, count=0))
"""


def test_a_gradient_and_an_update_that_a_loop_calls_in_turn(audit, audited):
    run = audit(SPLIT_STEP.format(seed="i"))
    assert run.status == 0 and "auditing loss + apply at" in run.err and "step 2" not in run.out
    assert [(each.state, each.losses) for each in audited] == [(["state['count']", "state['w']"], ["the loss"])]


@pytest.mark.matrix
@pytest.mark.parametrize("seed, failed", [("i", []), (0, ["key_reuse"])])
def test_the_checks_run_on_two_calls(audit, tmp_path, seed, failed):
    run = audit(SPLIT_STEP.format(seed=seed), "--json", tmp_path / "report.json")
    checks = {each.name: each.status for each in gg.Report.from_json((tmp_path / "report.json").read_text()).checks}
    assert [name for name in checks if checks[name] == "failed"] == failed and run.status == len(failed)
    assert checks["loss_slope"] == checks["frozen_leaves"] == "passed"


def test_the_options_name_a_method_and_its_loss(audit, audited):
    text = """
        class Trainer:
            def fit(self, w, x, key):
                w, value = update(w, x, key)
                return w, {"a": 2 * value, "b": value}
        train(Trainer().fit)
    """
    run = audit(text, "--step", "Trainer.fit", "--loss", 'output[1]["b"]', "--skip", "replicas")
    assert run.status == 0 and "auditing Trainer.fit" in run.err
    assert (audited[0].losses, audited[0].skip) == (["the loss"], ["replicas"])


@pytest.mark.parametrize(
    "text, options, said",
    [
        ("train(jax.jit(lambda *args: (jax.grad(loss)(*args), 0)), 2)", [], "updates none of its arguments"),
        ("train(jax.jit(update), 1)", ["--step", "other"], "update at script.py:8 takes a gradient"),
        ("train(update)", ["--skip", "slope"], "There is no check named slope"),
        further("train(lambda w, x, key: (jax.grad(loss)(w, x, key).sum(), 0), 1)", [], "returns none of"),
        further("train(update, 1)", ["--loss", "output[2]"], "It has output[1] and output[0]"),
        further("train(jax.jit(lambda *args: update(*args)), 1)", ["--step", "update"], "inside a transformation"),
        further(
            "jax.jit(jax.vmap(lambda w: jax.lax.scan(lambda w, x: update(w, x, key), w, xs)))(w[None])",
            [],
            "in a loop inside vmap",
        ),
        further(
            """
            gradient = jax.jit(jax.grad(loss))
            while True:
                w -= 0.1 * gradient(w, xs[0], key)
            """,
            [],
            "Calls that took a gradient: 256",
        ),
    ],
)
def test_with_no_audit_it_says_why(audit, audited, tmp_path, text, options, said):
    run = audit(text, "--json", tmp_path / "report.json", *options)
    report = gg.Report.from_json((tmp_path / "report.json").read_text())
    assert run.status == 2 and not report.ok and said in report.findings[0].cause and not audited
    assert report.findings[0].title in run.err


def test_an_audit_that_runs_no_check_is_no_pass(audit, audited):
    run = audit("train(jax.jit(update), 1)", "--skip", "loss_slope")
    assert run.status == 2 and "No check of update has run" in run.err and "No fault found" not in run.err


def test_switched_off_is_no_pass(audit, audited, settings):
    settings(enabled=False)
    run = audit("train(update)")
    assert run.status == 2 and "switched off" in run.err and not run.out


@pytest.mark.matrix
def test_a_second_step_that_is_left_out_gets_a_warning(audit, audited):
    text = """
        first, second = jax.jit(update), jax.jit(lambda v, x, key: update(v, x, key)[0])
        train(lambda w, x, key: first(second(w, x, key), x, key))
    """
    run = audit(text, "--loss", "output[1]")
    assert run.status == 0 and "<lambda> was not audited" in run.err and len(audited) == 1


def test_a_scripts_own_failure_is_kept(audit, audited, tmp_path):
    run = audit("sys.exit(7)", "--json", tmp_path / "report.json")
    assert (run.status, run.err) == (7, "") and not json.loads((tmp_path / "report.json").read_text())["ok"]
    with pytest.raises(ZeroDivisionError):
        audit("train(update, 1); 1 / 0")
    assert len(audited) == 1


def test_what_a_script_raises_when_it_is_ended_does_not_count(audit, audited):
    text = """
        try:
            train(jax.jit(update))
        except BaseException as error:
            raise RuntimeError("training has failed") from error
    """
    assert audit(text).status == 0


@pytest.mark.matrix
@pytest.mark.parametrize("step", ["update", "jax.jit(update)"])
def test_a_script_that_catches_everything_is_ended(tmp_path, step):
    text = f"""
step = {step}
while True:
    try:
        w, _ = step(w, xs[0], key)
    except:
        print("caught")
"""
    run = python("-m", "gradguard", "audit", script(tmp_path, COMMON + text), timeout=120)
    assert (run.returncode, run.stdout) == (1, "caught\n") and "A PRNG key is reused" in run.stderr


@pytest.mark.matrix
def test_a_module_on_two_devices_with_a_thread_that_never_ends(tmp_path):
    text = """
        import os, sys, threading
        os.environ["JAX_NUM_CPU_DEVICES"] = sys.argv[1]
        import jax, jax.numpy as jnp

        @jax.pmap
        def step(w, x):
            value, grad = jax.value_and_grad(lambda w: jnp.mean((x @ w - 1) ** 2))(w)
            return w - 0.1 * grad, value

        threading.Thread(target=threading.Event().wait).start()
        w = jnp.tile(jnp.arange(3.0), (2, 1))
        for i in range(100):
            w, value = step(w, jax.random.normal(jax.random.key(i), (2, 8, 3)))
    """
    script(tmp_path, text, "train.py")
    run = python("-m", "gradguard", "audit", "--json", "report.json", "-m", "train", 2, cwd=tmp_path, timeout=120)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["checks"][0]["status"] == "failed" and run.returncode == (not report["ok"]), run.stderr
