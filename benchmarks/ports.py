"""`gg.compare` against PyTorch: the examples' distilgpt2 and ResNet-50 against the models of `transformers`.

Each slip is planted in a copy of the example's source, and each run has a process of its own.

python ports.py                     # needs PyTorch, `transformers` and Flax
python ports.py gpt2 epsilon        # a single run, with its report
"""

import importlib.util
import sys
import tempfile
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import torch
import transformers
from common import ROOT, apart, peak_megabytes, table

import gradguard as gg
from gradguard.torch import reference

RIGHT_POOLING = ('padding="SAME"', "padding=((1, 1), (1, 1))")
# For each run, the replacements in the source. The line of the last one is that of the slip.
RUNS = {
    "gpt2": {
        "right": [],
        "epsilon": [("variance + 1e-5", "variance + 1e-6")],
        "split": [("q, k, v = jnp.split", "k, q, v = jnp.split")],
        "mask": [("jnp.tri(x.shape[1], dtype=bool)", "jnp.tri(x.shape[1], k=1, dtype=bool)")],
    },
    "resnet": {
        "right": [RIGHT_POOLING],
        "pooling": [('padding="SAME"', 'padding="SAME"')],
        "training": [RIGHT_POOLING],
    },
}
FILES = {"gpt2": "distilgpt2.py", "resnet": "resnet_port.py"}


def edited_example(model, run, folder):
    source = (ROOT / "examples" / FILES[model]).read_text()
    for old, new in RUNS[model][run]:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path = Path(folder) / FILES[model]
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def compare_gpt2(example):
    original = transformers.AutoModelForCausalLM.from_pretrained(example.NAME).eval()
    ids = transformers.AutoTokenizer.from_pretrained(example.NAME)(example.TEXT).input_ids

    def torch_loss(tokens):
        logits = original(tokens[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    tokens = jnp.asarray(np.resize(ids, (2, 65)))
    return gg.compare(reference(torch_loss, original), example.loss)(example.pretrained(), tokens)


def answer(report, replacements):
    """How far the report got for the slip."""
    errors = [finding for finding in report.findings if finding.severity == "error"]
    if not errors:
        return "same" + "+warning" * bool(report.findings)
    finding = errors[0]
    if not (replacements and finding.frames and replacements[-1][1] in finding.frames[0].source):
        return "elsewhere"
    return "patched" if report.patch() else "confirmed" if finding.details["confirmed"] else "named"


def one(model, run):
    with tempfile.TemporaryDirectory() as folder:
        example = edited_example(model, run, folder)
        start = time.perf_counter()
        report = compare_gpt2(example) if model == "gpt2" else example.compare(training=run == "training")
        elapsed = time.perf_counter() - start
        print(report, file=sys.stderr)
        print(elapsed, answer(report, RUNS[model][run]), peak_megabytes())


if __name__ == "__main__":
    if sys.argv[1:]:
        one(*sys.argv[1:])
    else:
        results = [(model, run, *apart(__file__, model, run)) for model in RUNS for run in RUNS[model]]
        rows = [[model, run, float(elapsed), said, round(float(peak))] for model, run, elapsed, said, peak in results]
        table("Against PyTorch, with loading the weights", ["model", "run", "seconds", "answer", "peak MB"], rows)
