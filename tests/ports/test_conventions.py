"""Each convention is named at its line, and a patch that is offered mends the port."""

# ruff: noqa: E501 (the table has one case a line)

import textwrap

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from porting import assert_same_model, compared, normal, params_of, seeded
from support import blames, further, load
from torch import nn

from gradguard._report.edits import file_changes
from gradguard._report.report import stored_edits

HEADER = "import equinox as eqx\nimport flax.linen as nn\nimport jax\nimport jax.numpy as jnp\nfrom flax import nnx\n"
ROWS, IMAGES = normal(6, 8), normal(2, 3, 8, 8)
KINKED = ROWS.at[0].set(0).at[1, :2].set(1).at[2, 3:5].set(7)
KERNEL = normal(3, 3, 3, 3, seed=1) / 4
TORCH_KERNEL = torch.tensor(KERNEL.tolist())
TO_LAST, TO_FIRST = "x.transpose(0, 2, 3, 1)", ".transpose(0, 3, 1, 2)"


def written(tmp_path, source, name="port"):
    (tmp_path / f"{name}.py").write_text(HEADER + textwrap.dedent(source))
    return load(name, tmp_path)


def patched(tmp_path, report):
    (change,) = file_changes(stored_edits(report))
    (tmp_path / "mended.py").write_bytes(change.new)
    return load("mended", tmp_path)


def weighted(y):
    """A loss that depends on where each entry is."""
    return (y.flatten() * (torch.arange(y.numel()) % 7)).sin().mean()


def rotated(x):
    angles = torch.arange(6.0)[:, None] / 2 ** torch.arange(4.0)
    q, k = (
        torch.view_as_complex(each.reshape(6, 4, 2)) * torch.polar(angles**0, angles) for each in (x * 1.1, x.sin())
    )
    return torch.view_as_real(q).flatten(1) @ torch.view_as_real(k).flatten(1).T


def case(convention, original, port, x=ROWS, is_patched=False, is_quick=False):
    marks = [] if is_quick else [pytest.mark.matrix]
    return pytest.param(convention.split(), original, port, x, is_patched, marks=marks, id=f"{convention}: {port[:30]}")


centred = "(x - x.mean(1, keepdims=True))"
norm = lambda x: F.layer_norm(x, [8])
CASES = [
    case("gelu", lambda x: F.gelu(x, approximate="tanh"), "jax.nn.gelu(x, approximate=False)", is_patched=True),
    case("gelu", F.gelu, "x * jax.nn.sigmoid(1.702 * x)"),
    case("epsilon", norm, "nn.LayerNorm(use_scale=False, use_bias=False).apply({}, x)"),
    case("epsilon", lambda x: x / (x.norm() + 1e-3), "x / (jnp.linalg.norm(x) + EPSILON)", is_patched=True),
    case("variance", norm, f"{centred} / jnp.sqrt(x.var(1, ddof=1, keepdims=True) + 1e-5)", is_patched=True),
    case("epsilon_outside", norm, f"{centred} / (x.std(1, keepdims=True) + 1e-5)"),
    case("epsilon variance", norm, f"{centred} / jnp.sqrt(x.var(1, ddof=1, keepdims=True) + 1e-6)", is_quick=True),
    case("epsilon", lambda x: F.group_norm(x, 3), "jax.nn.standardize(x, (2, 3), epsilon=1e-3)", IMAGES, True),
    case("epsilon", lambda x: F.instance_norm(x), "jax.nn.standardize(x, (2, 3), epsilon=1e-3)", IMAGES, True),
    case("padding", lambda x: F.conv2d(x, TORCH_KERNEL, None, 2, 1), "jax.lax.conv(x, KERNEL, (2, 2), 'SAME')", IMAGES, True),
    case("padding", lambda x: F.conv2d(x, TORCH_KERNEL).mean((2, 3)), "jax.lax.conv(x, KERNEL, (1, 1), 'SAME').mean((2, 3))", IMAGES, True),
    case("kernel_flip", lambda x: F.conv2d(x, TORCH_KERNEL), "jax.lax.conv(x, KERNEL[..., ::-1, ::-1], (1, 1), 'VALID')", IMAGES),
    case(
        "padding",
        lambda x: F.conv_transpose2d(x, TORCH_KERNEL, None, 2, 1, 1),
        "jax.lax.conv_transpose(x, KERNEL, (2, 2), 'SAME', None, ('NCHW', 'OIHW', 'NCHW'), True)",
        IMAGES,
        is_patched=True,
    ),
    case("padding", lambda x: F.max_pool2d(x, 3, 2, 1), f"nn.max_pool({TO_LAST}, (3, 3), (2, 2), 'SAME'){TO_FIRST}", IMAGES, True, True),
    case("padding_counts", lambda x: F.avg_pool2d(x, 3, 1, 1), f"nn.avg_pool({TO_LAST}, (3, 3), padding='SAME', count_include_pad=False){TO_FIRST}", IMAGES, True),
    case("border", lambda x: F.conv2d(F.pad(x, [1] * 4, "replicate"), TORCH_KERNEL), "jax.lax.conv(x, KERNEL, (1, 1), 'SAME')", IMAGES),
    case("resizing", lambda x: F.interpolate(x, 12, mode="bilinear", align_corners=True), "jax.image.resize(x, (2, 3, 12, 12), 'linear')", IMAGES),
    case("resizing", lambda x: F.interpolate(x.tanh(), 4), "jax.image.resize(jnp.tanh(x), (2, 3, 4, 4), 'nearest')", IMAGES),
    case("antialiasing", lambda x: F.interpolate(x, 4, mode="bilinear"), "jax.image.resize(x, (2, 3, 4, 4), 'linear')", IMAGES, True),
    case("cubic_kernel", lambda x: F.interpolate(x, 16, mode="bicubic"), "jax.image.resize(x, (2, 3, 16, 16), 'cubic')", IMAGES),
    case("repeating", lambda x: x.repeat_interleave(2, 1), "jnp.tile(x, (1, 2))"),
    case("repeating", lambda x: x[:, None].expand(6, 2, 8).reshape(12, 8), "jnp.tile(x, (2, 1))"),
    case("padding_index", lambda x: F.embedding(torch.tensor([0, 2, 0]), x, 0), "x[jnp.array([0, 2, 0])]"),
    case("split_order", lambda x: (lambda a, b: a * b.sigmoid())(*x.chunk(2, 1)), "jax.nn.sigmoid(x[:, :4]) * x[:, 4:]", is_quick=True),
    case("rotary", rotated, "rotate(x * 1.1) @ rotate(jnp.sin(x)).T", is_quick=True),
    case("abs_at_zero", lambda x: x.abs() + x, "jnp.abs(x) + x", KINKED, is_quick=True),
    case("relu_at_zero", lambda x: F.leaky_relu(x * 1.1, 0.2, inplace=True), "jax.nn.leaky_relu(x * 1.1, 0.2)", KINKED),
    case("clamp_at_bound", lambda x: x.clamp(-1, 1), "jnp.clip(x, -1, 1)", KINKED),
    case("norm_at_zero", F.normalize, "x / jnp.maximum(jnp.linalg.norm(x, axis=1, keepdims=True), 1e-12)", KINKED),
    case("tied_maximum", lambda x: x.max(1).values, "x.max(1)", KINKED),
]  # fmt: skip
PORT = """
EPSILON, KERNEL = 1e-4, jnp.array({kernel})

def rotate(x):
    a, b = jnp.split(x, 2, axis=1)  # culprit
    angles = jnp.arange(6)[:, None] / 2 ** jnp.arange(4)
    return jnp.hstack([a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)])

def loss(x):
    y = {port}  {mark}
    return jnp.sin(y.ravel() * (jnp.arange(y.size) % 7)).mean()
"""


@pytest.mark.parametrize("conventions, original, port, x, is_patched", CASES)
def test_a_convention(conventions, original, port, x, is_patched, tmp_path):
    mark = "" if "rotate" in port else "# culprit"
    module = written(tmp_path, PORT.format(kernel=KERNEL.tolist(), port=port, mark=mark))
    torch_loss = lambda x: weighted(original(x))
    report = compared(torch_loss, None, module.loss, x)
    (finding,) = report.findings
    assert finding.details.get("conventions") == conventions and blames(finding), report
    assert "all results agree" in finding.cause and report.checks[1].status == "failed"
    assert bool(report.patch()) == is_patched, report
    if is_patched:
        assert_same_model(compared(torch_loss, None, patched(tmp_path, report).loss, x))


@pytest.mark.parametrize("order, convention", [("i, g, f, o", "gate_order"), further("i, f, g, o", "forget_bias")])
def test_the_gates_of_a_recurrent_cell(order, convention, tmp_path):
    cell = seeded(lambda: nn.LSTMCell(8, 4))
    port = written(
        tmp_path,
        f"""
        def loss(p, xs):
            h = c = jnp.zeros(4)
            for x in xs:
                z = p["weight_ih"] @ x + p["weight_hh"] @ h + p["bias_ih"] + p["bias_hh"]
                {order} = jnp.split(z, 4)  {"# culprit" * (convention == "gate_order")}
                keep = jax.nn.sigmoid(f{" + 1)  # culprit" if convention == "forget_bias" else ")"}
                c = keep * c + jax.nn.sigmoid(i) * jnp.tanh(g)
                h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return h.sum()
        """,
    )

    def torch_loss(xs):
        state = None
        for x in xs:
            state = cell(x, state)
        return state[0].sum()

    (finding,) = compared(torch_loss, cell, port.loss, params_of(cell), ROWS[:3]).findings
    assert finding.details["conventions"] == [convention] and blames(finding)


LAYERS = {
    "nnx": """
        class Model(nnx.Module):
            def __init__(self):
                self.norm = nnx.LayerNorm(8, rngs=nnx.Rngs(0))

            def __call__(self, x):
                return jax.nn.gelu(self.norm(x))

        make = Model
        loss = lambda model, x: jnp.sin(model(x)).mean()
    """,
    "equinox": """
        class Model(eqx.Module):
            norm: eqx.nn.LayerNorm

            def __init__(self):
                self.norm = eqx.nn.LayerNorm(8, eps=1e-6)

            def __call__(self, x):
                return jax.nn.gelu(self.norm(x))

        make = Model
        loss = lambda model, x: jnp.sin(jax.vmap(model)(x)).mean()
    """,
    "linen": """
        class Model(nn.Module):
            def setup(self):
                self.norm = nn.LayerNorm()

            def __call__(self, x):
                return nn.gelu(self.norm(x))

        make = lambda: Model().init(jax.random.key(0), jnp.ones(8))
        loss = lambda params, x: jnp.sin(Model().apply(params, x)).mean()
    """,
    "default": """
        def normalise(p, x, eps=1e-6):
            return jax.nn.standardize(x, epsilon=eps) * p[0] + p[1]

        make = lambda: (jnp.ones(8), jnp.zeros(8))
        loss = jax.jit(lambda p, x: jnp.sin(jax.nn.gelu(normalise(p, x))).mean())
    """,
}


@pytest.mark.parametrize("library", ["nnx", *map(further, ["equinox", "linen", "default"])])
def test_two_conventions_get_one_patch(library, tmp_path):
    model = nn.Sequential(nn.LayerNorm(8), nn.GELU())
    port, torch_loss = written(tmp_path, LAYERS[library]), lambda x: model(x).sin().mean()
    report = compared(torch_loss, model, port.loss, port.make(), ROWS)
    assert [(each.details["conventions"], each.details["reference_module"]) for each in report.findings] == [
        (["epsilon"], "0"),
        (["gelu"], "1"),
    ]
    mended = patched(tmp_path, report)
    assert_same_model(compared(torch_loss, model, mended.loss, mended.make(), ROWS))


@pytest.mark.matrix
def test_a_constructor_whose_layer_is_cloned_gets_no_patch(tmp_path):
    source = LAYERS["nnx"].replace("Rngs(0))", "Rngs(0))\n                self.other = nnx.clone(self.norm)")
    model, port = nn.Sequential(nn.LayerNorm(8), nn.GELU("tanh")), written(tmp_path, source)
    report = compared(lambda x: model(x).sin().mean(), model, port.loss, port.make(), ROWS)
    assert report.findings[0].details["conventions"] == ["epsilon"] and not report.patch()


def test_a_convention_is_told_beside_a_slip_and_padding_that_is_cropped_is_none():
    def torch_loss(x):
        y = F.gelu(F.conv2d(x, TORCH_KERNEL, padding=1)[..., 1:-1, 1:-1])
        return (y.sin() + y).square().mean()

    def loss(x):
        y = jax.nn.gelu(jax.lax.conv(x, KERNEL, (1, 1), "VALID"))
        y = jnp.sin(y) - y  # culprit
        return jnp.mean(y**2)

    convention, slip = compared(torch_loss, None, loss, IMAGES).findings
    assert convention.details["conventions"] == ["gelu"] and "Something else still differs" in convention.cause
    assert "edits" not in convention.details and blames(slip) and slip.details["confirmed"]
