"""An edit is tried on the user's own code, wherever that is checked, and leaves no trace in their program."""

import gc
import threading
import weakref

import jax
import jax.numpy as jnp
import pytest

import gradguard as gg
from gradguard._calls.detached import detached
from gradguard._diagnose.fixes.source.file import SourceFiles
from gradguard._diagnose.fixes.source.running import EditedCode

ZERO = jnp.zeros(2)
TRAINING = """
import gradguard as gg

reports = []

@jax.jit
def length(x):
    return jnp.linalg.norm(x)

def loss(w):
    return length(w)

class Trainer:
    scale = 2.0

    def __init__(self):
        self.step = jax.jit(self._step)

    def _step(self, w, batch):
        def loss(w):
            return self.scale * jnp.linalg.norm(w * batch["x"]) + w @ batch["x"]

        return gg.checked_grad(loss, on_fault=reports.append)(w)
"""


def is_real(report):
    return "Replayed with this edit" in report.findings[0].fix and "safe_norm(" in report.patch()


FORMS = {
    "eager": lambda loss, tell: gg.checked_grad(loss, on_fault=tell)(ZERO),
    "jit": lambda loss, tell: jax.jit(gg.checked_grad(loss, on_fault=tell))(ZERO),
    "loss": lambda loss, tell: jax.jit(jax.grad(gg.checked(loss, on_fault=tell)))(ZERO),
    "step": lambda loss, tell: gg.checked(jax.jit(lambda w: w - jax.grad(loss)(w)), on_fault=tell)(ZERO),
    "vmap": lambda loss, tell: jax.jit(jax.grad(lambda w: jax.vmap(gg.checked(loss, on_fault=tell))(w).sum()))(
        jnp.stack([ZERO + 1, ZERO])
    ),
    "closure": lambda loss, tell: jax.jit(jax.grad(lambda w: gg.checked(lambda: loss(w), on_fault=tell)()))(ZERO),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_check_proves_the_real_edit(program, form):
    user, reports = program(TRAINING).module, []
    code = user.length.__wrapped__.__code__
    jax.block_until_ready(FORMS[form](user.loss, reports.append))
    gg.wait()
    assert is_real(reports[0]) == (form != "eager")  # eager code is run again only when a patch is asked for
    assert reports[0].patch() and is_real(reports[0]), reports[0]
    assert user.length.__wrapped__.__code__ is code and not vars(user.length.__wrapped__)
    assert jnp.isnan(jax.grad(user.loss)(ZERO)).all()  # JAX's caches haven't kept the edit


@pytest.mark.slow
def test_a_loss_that_closes_over_tracers_and_keeps_nothing_alive(program):
    user = program(TRAINING).module
    trainer = user.Trainer()
    with jax.checking_leaks():
        trainer.step(ZERO, {"x": jnp.ones(2), "unused": ZERO}).block_until_ready()
    gg.wait()
    assert is_real(user.reports[0]), user.reports[0]
    alive = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert alive() is None


@pytest.mark.slow
def test_a_function_with_side_effects_is_left_with_no_tracer(program):
    user = program("""
        class Stream:
            key = None

        stream, history = Stream(), []
        stream.key = jax.random.key(0)

        def loss(x):
            stream.key, key = jax.random.split(stream.key)
            history.append({"sum": x.sum()})
            return jnp.linalg.norm(x * jax.random.normal(key, x.shape))
    """)
    before = user.module.stream.key
    assert is_real(user.explain(ZERO)) and user.module.stream.key is before and user.module.history == []


def test_other_threads_run_the_old_code_meanwhile(program):
    user, sources = program("def loss(x, *, k=1):\n    return x + k\n"), SourceFiles()
    file, results = sources.file(str(user.path)), []
    with EditedCode(sources, [file.edit((6, 13), (6, 14), "-")]):
        other = threading.Thread(target=lambda: results.append(user.module.loss(5)))
        other.start(), other.join()
        results.append(user.module.loss(5))
    assert [*results, user.module.loss(5)] == [6, 4, 6]


def test_a_diagnosis_that_starts_during_another_trial_finds_the_function(program):
    user, earlier = program("def loss(x):\n    return x + 1\n"), SourceFiles()
    with EditedCode(earlier, [earlier.file(str(user.path)).edit((6, 13), (6, 14), "-")]):
        later = SourceFiles()
        file = later.file(str(user.path))
    with EditedCode(later, [file.edit((6, 13), (6, 14), "*")]):
        assert user.module.loss(5) == 5


def test_a_closure_that_is_recorded_during_another_trial_keeps_its_own_code(program):
    user, sources = program("def scaled(k):\n    return lambda x: x + k\n"), SourceFiles()
    loss = user.module.scaled(2)
    file = sources.file(str(user.path))
    with EditedCode(sources, [file.edit((6, 23), (6, 24), "-")]):
        make = detached(loss, [])
    with EditedCode(sources, [file.edit((6, 23), (6, 24), "*")]) as edited:
        assert make([], edited.adopt)(5) == 10


def test_text_that_is_not_the_running_code_is_not_edited(program):
    user = program("def loss(x):\n    return jnp.linalg.norm(x) + 1\n")
    user.path.write_text(user.text.replace("+ 1", "- 1"))
    report = user.explain(ZERO)
    assert report.patch() == "" and "Replayed with a stand-in" in report.findings[0].fix


def test_code_with_no_source_gets_a_stand_in():
    loss = eval("lambda x: jnp.linalg.norm(x)")
    report = gg.explain(loss)(ZERO)
    assert report.patch() == "" and "Use gg.safe_norm here. Replayed with a stand-in" in report.findings[0].fix


def test_a_notebook_cell_gets_its_edit_shown():
    shell = pytest.importorskip("IPython").InteractiveShell()
    shell.run_cell("import jax.numpy as jnp\ndef loss(x):\n    return jnp.linalg.norm(x)")
    report = gg.explain(shell.user_ns["loss"])(ZERO)
    assert "+ return safe_norm(x)" in report.findings[0].details["diff"] and report.patch() == ""


@pytest.mark.slow
def test_a_flax_method_that_makes_parameters_is_not_wrapped(program):
    user = program("""
        import flax.linen as nn

        class Model(nn.Module):
            @nn.compact
            def __call__(self):
                return jnp.sum(jnp.sqrt(self.param("w", nn.initializers.zeros, (2,))) ** 2)

        def loss(variables):
            return Model().apply(variables)
    """)
    variables = user.module.Model().init(jax.random.key(0))
    patched = user.patched(user.explain(variables))
    assert "@gg.stabilize\ndef loss" in patched.text
    jax.jit(patched.module.Model().init)(jax.random.key(0))
