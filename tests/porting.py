"""What the tests of ports share."""

import jax.numpy as jnp
import numpy as np
import torch

import gradguard as gg
from gradguard.torch import reference


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def array(tensor):
    return jnp.array(tensor.detach().numpy())


def params_of(module):
    return {name: array(tensor) for name, tensor in module.named_parameters()}


def seeded(make):
    torch.manual_seed(0)
    return make()


def dense(params, name, x):
    return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]


def compared(torch_loss, module, loss, *args, **options):
    report = gg.compare(reference(torch_loss, module), loss, **options)(*args)
    assert gg.Report.from_json(report.to_json()).text() == report.text()
    return report


def assert_same_model(report):
    assert not report.findings, report
    assert [check.status for check in report.checks] == ["passed"] * 3, report


def only_finding(report, pattern, severity="error"):
    assert [(each.details.get("pattern"), each.severity) for each in report.findings] == [(pattern, severity)], report
    return report.findings[0]
