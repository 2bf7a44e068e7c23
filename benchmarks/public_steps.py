"""`gg.audit_step` on the train steps of Flax's ImageNet and WMT examples, as they are and with planted bugs.

python public_steps.py CLONE_OF_FLAX

The edits below fit commit 18f8f31. The models are small, the data is random, and there are 4 CPU devices.
"""

import functools
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
from common import table
from support import load

import gradguard as gg

DEVICES = 4
# The examples import these for their data, logs and checkpoints. Their train steps use none of them.
UNUSED = "bleu clu decode input_pipeline ml_collections tensorflow tensorflow_datasets".split()
UNUSED += ["flax.training.checkpoints", "orbax", "orbax.checkpoint"]
EDITS = [
    ("imagenet", "none", "", ""),
    ("imagenet", "psum for pmean", "grads = lax.pmean(", "grads = lax.psum("),
    ("imagenet", "no pmean", "grads = lax.pmean(", "lax.pmean("),
    ("wmt", "none", "", ""),
    ("wmt", "none, with label smoothing", "label_smoothing=0.0,\n", "label_smoothing=0.1,\n"),
    ("wmt", "one dropout key for all devices", "fold_in(dropout_rng,", "fold_in(jax.random.key(0),"),
    ("wmt", "one dropout key for all steps", "fold_in(dropout_rng, state.step)", "fold_in(dropout_rng, 0)"),
    ("wmt", "no pmean", "grads = jax.lax.pmean(", "jax.lax.pmean("),
]
RANDOM = np.random.default_rng(0)
replicated = functools.partial(jax.tree.map, lambda x: np.stack([x] * DEVICES))


def imagenet(train):
    model = train.create_model(model_cls=train.models._ResNet1, half_precision=False, num_filters=8)
    config = types.SimpleNamespace(half_precision=False, momentum=0.9, warmup_epochs=5, num_epochs=100)
    rate = train.create_learning_rate_fn(config, 0.1, 10)
    state = train.create_train_state(jax.random.key(0), config, model, 16, rate)
    step = functools.partial(train.train_step, learning_rate_fn=rate)
    step = jax.pmap(step, "batch", in_axes=(None, 0), out_axes=(None, 0))
    images, labels = np.float32(RANDOM.normal(size=(DEVICES, 4, 16, 16, 3))), RANDOM.integers(10, size=(DEVICES, 4))
    return gg.audit_step(step)(state, {"image": images, "label": labels})


def wmt(train):
    sizes = {"emb_dim": 16, "num_heads": 2, "num_layers": 1, "qkv_dim": 16, "mlp_dim": 32, "max_len": 8}
    config, rate = train.models.TransformerConfig(32, 32, **sizes), train.create_learning_rate_schedule(0.06, 1000)
    model, tokens = train.models.Transformer(config.replace(deterministic=True)), np.ones((2, 8))
    params = jax.jit(model.init)(jax.random.key(0), tokens, tokens)["params"]
    state = train.TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(rate), dynamic_scale=None)
    step = functools.partial(train.train_step, config=config, learning_rate_fn=rate)
    batch = {name: RANDOM.integers(1, 32, (DEVICES, 2, 8)) for name in ("inputs", "targets")}
    keys = jax.random.split(jax.random.key(1), DEVICES)
    return gg.audit_step(jax.pmap(step, "batch", donate_argnums=0))(replicated(state), batch, dropout_rng=keys)


def audit(examples, name, old, new):
    source = (examples / name / "train.py").read_text()
    assert old in source, f"{name}/train.py has changed"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(source.replace(old, new, 1))
        load("models", examples / name)
        return {"imagenet": imagenet, "wmt": wmt}[name](load("train", Path(folder)))


def main(clone):
    jax.config.update("jax_num_cpu_devices", DEVICES)
    sys.modules.update({name: mock.MagicMock() for name in UNUSED})
    rows = []
    for name, bug, old, new in EDITS:
        report = audit(Path(clone, "examples"), name, old, new)
        print(report, file=sys.stderr)
        passed = sum(check.status == "passed" for check in report.checks)
        found = [f"{each.title}, at {[frame.source.strip() for frame in each.frames[:1]]}" for each in report.findings]
        rows.append([name, bug, passed, "; ".join(found) or "none"])
    table("Flax's examples on 4 devices", ["example", "planted bug", "checks passed", "findings"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
