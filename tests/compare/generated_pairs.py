"""Pairs of small programs from a seed: a reference, and a rewrite that is harmless or has one slip on a known line.

The truth is both programs with float64 for every dtype. Nothing of gradguard's has a part in it. To check the labels:

    cd tests && python -m compare.generated_pairs 0 200

Both programs are written from one template. The first column of its lines says what they are:

    =   the reference's form of a passage
    |   another form of that passage, which gives the same result
    +   a further line of the form above

`{right|wrong|wrong}` is a place for a slip, and `FACTOR` stands for a number from 1.001 to 2.
"""

import dataclasses
import re
import runpy
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from gradguard._jax.config import enable_x64

SLIP = re.compile(r"\{([^{}]*\|[^{}]*)\}")
SAME, DIFFERENT = 1e-10, 1e-6  # in 64 bits, a healthy pair's gap is below the first, and a slip's above the second

HEAD = """\
import jax
import jax.numpy as jnp

COMPUTE, WIDE = jnp.{}, jnp.{}

def cast(tree):
    return jax.tree.map(lambda leaf: leaf.astype(COMPUTE), tree)
"""
ACTIVATION = """
= def activation(x):
+     return jax.nn.silu(x)
| def activation(x):
+     return jax.nn.{silu|gelu|mish}(x)
| def activation(x):
+     return x * {jax.nn.sigmoid(x)|jax.lax.stop_gradient(jax.nn.sigmoid(x))|jax.nn.sigmoid(FACTOR * x)}
| def activation(x):
+     return 0.5 * x * (1 {+|-} jnp.tanh({x / 2|x}))
| @jax.custom_vjp
+ def activation(x):
+     return x * jax.nn.sigmoid(x)
+
+ def activation_bwd(x, dy):
+     s = jax.nn.sigmoid(x)
+     slope = s {+|-} x * s{ * (1 - s)|| * (1 - s) * FACTOR}
+     return (dy * slope,)
+
+ activation.defvjp(lambda x: (activation(x), x), activation_bwd)
"""
NORM = """
  def norm(x, gain):
      x = x.astype(WIDE)
=     centred = x - x.{mean|max}({-1|-2}, keepdims=True)
|     centred = x - jnp.sum(x, -1, keepdims=True) / {x.shape[-1]|(x.shape[-1] - 1)}
=     variance = jnp.{mean|sum}(centred**2, -1, keepdims=True)
|     variance = jnp.var({x|jax.lax.stop_gradient(x)}, -1, keepdims=True{|, ddof=1})
|     variance = jnp.einsum("...d,...d->...", centred, centred)[..., None] / {x.shape[-1]|(x.shape[-1] - 1)}
=     normed = centred / {jnp.sqrt(variance + 1e-5)|jnp.sqrt(variance + 1e-3)|(jnp.sqrt(variance) + 1e-3)}
|     normed = centred * jax.lax.rsqrt(variance + {1e-5|1e-6|1e-4})
      return normed.astype(COMPUTE) * {gain|(1 + gain)}
"""
LAYERS = """
  def run_layers(layers, x):
=     for p in layers:
+         x = layer(p, x)
+     return x
|     for p in layers:
+         x = jax.checkpoint(layer)(p, x)
+     return x
|     stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
+     return jax.lax.scan(lambda x, p: (layer(p, x), None), x, stacked)[0]
|     stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
+     return jax.lax.scan(jax.checkpoint(lambda x, p: (layer(p, x), None)), x, stacked)[0]
"""
CROSS_ENTROPY = """
  def criterion(logits, labels):
=     logp = jax.nn.log_softmax({logits|FACTOR * logits}, {-1|-2})
|     logp = logits - jax.nn.logsumexp({logits|jax.lax.stop_gradient(logits)}, {-1|-2}, keepdims=True)
=     picked = jnp.take_along_axis(logp, labels[..., None], -1)[..., 0]
|     picked = jnp.{sum|mean}(logp * jax.nn.one_hot(labels, logp.shape[-1], dtype=WIDE), -1)
=     return -picked.{mean|sum}()
|     return -jnp.sum(picked) / {picked.size|(picked.size - 1)}
"""
SQUARED_ERROR = """
  def criterion(prediction, target):
      error = prediction {-|+} target
=     return jnp.{mean|sum}(error**2)
|     return jnp.vdot(error, {error|jax.lax.stop_gradient(error)}) / error.size
|     return jnp.square(error).{sum|mean}(-1).mean() / error.shape[-1]
"""
LOSS = """
  def batch_loss(params, x, y):
      return criterion(model(cast(params), x).astype(WIDE), y)

  def program(params, x, y):
=     return batch_loss(params, x, y)
|     losses = jax.vmap(lambda x, y: batch_loss(params, x, y))(*(a.reshape(2, -1, *a.shape[1:]) for a in (x, y)))
+     return losses.{mean|sum}()
|     losses = jax.lax.map(lambda part: batch_loss(params, *part), [a.reshape(2, -1, *a.shape[1:]) for a in (x, y)])
+     return jnp.sum(losses) / {2|(2 * FACTOR)}
"""
MLP = """
  def layer(p, x):
      h = norm(x, p["gain"])
=     gate = h @ p["gate"] {+|-} p["bias"]
+     up = h @ p["up"]
|     gate, up = jnp.split(h @ jnp.concatenate({[p["gate"], p["up"]]|[p["up"], p["gate"]]}, 1), 2, -1)
+     gate = gate{ + p["bias"]| + FACTOR * p["bias"]}
|     gate = (p["gate"].T @ h.T {+|-} p["bias"][:, None]).T
+     up = (p["up"].T @ {h|x}.T).T
      h = activation(gate) {*|+} up
=     return {x|FACTOR * x} + h @ p["down"]
|     return jnp.einsum("bf,fd->bd", h, p["down"]) {+|-} x
|     return x + jax.vmap(lambda row: {row|FACTOR * row} @ p["down"])(h)

  def model(params, x):
      x = run_layers(params["layers"], cast(x) @ params["stem"])
=     return x @ params["head"]
|     return jnp.einsum("bd,dc->bc", {x|jax.lax.stop_gradient(x)}, params["head"])
"""
ATTENTION = """
  def layer(p, x):
      b, t, d = x.shape
      h = norm(x, p["gain"])
=     q, k, v = ((h @ p[name]).reshape(b, t, 2, -1) for name in {"qkv"|"kqv"})
|     fused = h @ jnp.concatenate([p[name] for name in {"qkv"|"qvk"}], 1)
+     q, k, v = jnp.split(fused.reshape(b, t, 6, -1), 3, 2)
=     scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1) / {(d // 2)|d} ** 0.5
|     scores = jnp.einsum("bqhe,bkhe->{bhqk|bhkq}", q * (d // 2) ** -0.5, {k|FACTOR * k})
=     mask = jnp.tri(t, dtype=bool{|, k=1})
|     mask = jnp.arange(t)[:, None]{| + 1} >= jnp.arange(t)
=     weights = jax.nn.softmax(jnp.where(mask, scores.astype(WIDE), -1e9), {-1|-2})
|     weights = jax.nn.softmax(scores.astype(WIDE), {-1|-2}, where=mask)
|     scores = jnp.where(mask, scores.astype(WIDE), -1e9)
+     weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
+     weights = weights / {weights|jax.lax.stop_gradient(weights)}.sum(-1, keepdims=True)
=     mixed = (weights.astype(COMPUTE) @ v.swapaxes(1, 2)){.swapaxes(1, 2)|}.reshape(b, t, d)
+     x = x + mixed @ {p["o"]|p["o"].T}
|     mixed = jnp.einsum("{bhqk|bhkq},bkhe->bqhe", weights.astype(COMPUTE), v)
+     x = x + jnp.einsum("bqhe,hed->bqd", {mixed|FACTOR * mixed}, p["o"].reshape(2, -1, d))
      return {x + |}activation(x @ p["up"]) @ p["down"]

  def model(params, tokens):
=     x = params["embed"][tokens]
|     x = jax.nn.one_hot(tokens, len(params["embed"]), dtype=COMPUTE) @ params["embed"]
      x = x + params["positions"][{:-1|1:}]
      return run_layers(params["layers"], x) @ params["head"]
"""
RECURRENCE = """
  def cell(p, h, x):
=     gate = jax.nn.sigmoid(x @ p["xz"] {+|-} h @ p["hz"] + p["bias"])
|     gate = jax.nn.sigmoid(jnp.concatenate({[x, h]|[h, x]}, -1) @ jnp.concatenate([p["xz"], p["hz"]]) + p["bias"])
=     proposal = jnp.{tanh|sin}(x @ p["xc"] + h @ {p["hc"]|p["hc"].T})
|     drive = jnp.einsum("bi,io->bo", h, p["hc"]) + jnp.einsum("bi,{io|oi}->bo", x, p["xc"])
+     proposal = 2 * jax.nn.sigmoid({2 * drive|drive}) - 1
=     return (1 - gate) * {h|jax.lax.stop_gradient(h)|FACTOR * h} + gate * proposal
|     return h + {gate|(1 - gate)} * (proposal{ - h|| + h})

  def layer(p, xs):
      h = jnp.zeros_like(xs[:, 0])
=     states = []
+     for t in range(xs.shape[1]):
+         h = cell(p, h, xs[:, {t|t - 1}])
+         states.append(h)
+     states = jnp.stack(states, 1)
|     def advance(h, x):
+         new = cell(p, h, x)
+         return new, new
+
+     states = jax.lax.scan(advance, h, xs.swapaxes(0, 1){|, reverse=True})[1].swapaxes(0, 1)
      return xs + {states|FACTOR * states}

  def model(params, x):
      x = run_layers(params["layers"], cast(x) @ params["stem"])
=     return x.{mean|sum}(1) @ params["head"]
|     return jnp.einsum("btd,dc->bc", x, params["head"]) / {x.shape[1]|(x.shape[1] + 1)}
"""
CONVOLUTION = """
  def convolve(x, w):
=     return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "{HWIO|WHIO}", "NHWC"))
|     w = w.transpose({3, 2|2, 3}, 0, 1)
+     return jax.lax.conv(x.transpose(0, 3, 1, 2), w, (1, 1), "SAME").transpose(0, 2, 3, 1)
|     n = x.shape[1]
+     padded = jnp.pad(x, [(0, 0), {(1, 1)|(2, 0)}, (1, 1), (0, 0)]{|, "edge"})
+     patches = jnp.concatenate([padded[:, i : i + n, j : j + n] for i in range(3) for j in range(3)], -1)
+     return patches @ {w|w[::-1, ::-1]}.reshape(-1, w.shape[-1])

  def layer(p, x):
      h = convolve(norm(x, p["gain"]), p["kernel"])
      h = h {+|-} p["bias"]
=     return x + {|FACTOR * }activation(h)
|     return activation(h) + {x|jax.lax.stop_gradient(x)}

  def model(params, x):
      x = run_layers(params["layers"], cast(x) @ params["stem"])
=     return x.{mean|max}((1, 2)) @ params["head"]
|     return (x @ params["head"]).reshape(len(x), -1, params["head"].shape[1]).{mean|sum}(1)
"""
SIMULATION = """
  DT = 0.125

  def acceleration(params, u, v, push):
=     curvature = jnp.roll(u, 1, -1) - 2 * u + jnp.roll(u, {-1|1|-2}, -1)
|     padded = jnp.pad(u, [(0, 0), (1, 1)], {"wrap"|"edge"})
+     curvature = jnp.diff(padded, 2)
|     stretch = jnp.roll(u, -1, {-1|0}) - u
+     curvature = stretch {-|+} jnp.roll(stretch, 1, -1)
=     force = params["stiffness"] * curvature - {jnp.sin(u)|u|jnp.tanh(u)} + push
|     force = push - (jnp.sin({u|jax.lax.stop_gradient(u)}) {-|+} curvature * params["stiffness"])
=     return (force - {0.25|0.25 * FACTOR} * v) {/|*} params["mass"]
|     inverse = jnp.reciprocal(params["mass"])
+     return force * inverse - v{ * inverse|} / 4

  def advance(params, state, push):
      u, v = state
      kick = acceleration(params, u, v, push)
=     new = v + DT * {kick|FACTOR * kick}
+     return u + DT * {new|v}, new
|     return u + DT * v + {DT**2|DT**2 / 2} * kick, DT * kick + v

  def model(params, u):
      state = cast(u), jnp.zeros_like(cast(u))
=     for push in params["pushes"]:
+         state = advance(params, state, push)
|     state, _ = jax.lax.scan(lambda s, push: (advance(params, s, push), None), state, params["pushes"])
|     step = jax.checkpoint(lambda i, state: advance(params, state, params["pushes"][{i|i - 1}]))
+     state = jax.lax.fori_loop(0, len(params["pushes"]), step, state)
      return state[0] + {0.5|0.5 * FACTOR} * state[1]
"""
# The step returns its gradient's size, or clipping would hide a gradient that is wrong by a factor.
TRAIN_STEP = """
  RATE, B1, B2, DECAY, MAX_NORM = 0.05, 0.9, 0.99, 0.1, 0.125

  def layer(p, x):
=     return x + jnp.tanh(x @ p["w"] {+|-} p["bias"])
|     return jnp.tanh(p["bias"] + jnp.einsum("bi,{io|oi}->bo", x, p["w"])) + x

  def loss(params, x, y):
      params = cast(params)
      x = run_layers(params["layers"], cast(x) @ params["stem"])
      return criterion((x @ params["head"]).astype(WIDE), y)

  def gradients(params, x, y):
=     return jax.value_and_grad(loss)(params, x, y)
|     parts = [a.reshape(2, -1, a.shape[1]) for a in (x, y)]
+     results = jax.lax.map(lambda part: jax.value_and_grad(loss)(params, *part), parts)
+     return jax.tree.map(lambda a: a.{mean|sum}(0), results)
|     results = jax.vmap(jax.value_and_grad(loss), (None, 0, 0))(params, x[:, None], y[:, None])
+     return jax.tree.map(lambda a: a.sum(0) / {len(x)|(len(x) - 1)}, results)

  def update(p, g, m, v, count):
=     m = B1 * m + {(1 - B1)|(1 - B2)} * g
|     m = m + (1 - B1) * (g {-|+} m)
=     v = {B2|B1} * v + (1 - B2) * g**2
|     v = v + (1 - B2) * (g * g{ - v|})
      first, second = 1 - B1 ** {count|(count - 1)}, 1 - B2**count
=     direction = m / first / (jnp.sqrt(v / second) + {1e-6|1e-4})
|     direction = m * (jnp.sqrt(second) / first) / (jnp.sqrt(v) + 1e-6{ * jnp.sqrt(second)|})
=     return p - RATE * ({direction|FACTOR * direction}{ + DECAY * p|}), m, v
|     return p * (1 - {RATE * DECAY|DECAY}) {-|+} RATE * direction, m, v

  def program(params, moments, count, x, y):
      value, grads = gradients(params, x, y)
      leaves, tree = jax.tree.flatten(grads)
=     size = jnp.sqrt(sum(jnp.{sum|mean}(g**2) for g in leaves))
|     size = jnp.linalg.norm(jnp.concatenate([g.ravel() for g in leaves]){|, 1})
=     scale = jnp.{minimum|maximum}(1, MAX_NORM / size)
|     scale = MAX_NORM / jnp.maximum({size|FACTOR * size}, MAX_NORM)
      rows = zip(jax.tree.leaves(params), leaves, *map(jax.tree.leaves, moments))
      params, m, v = zip(*(update(p, scale * g, m, v, count) for p, g, m, v in rows))
      return tree.unflatten(params), (tree.unflatten(m), tree.unflatten(v)), count + 1, value, size
"""
FAMILIES = {
    "mlp": ACTIVATION + NORM + MLP + LAYERS + CROSS_ENTROPY + LOSS,
    "attention": ACTIVATION + NORM + ATTENTION + LAYERS + CROSS_ENTROPY + LOSS,
    "recurrence": RECURRENCE + LAYERS + SQUARED_ERROR + LOSS,
    "convolution": ACTIVATION + NORM + CONVOLUTION + LAYERS + CROSS_ENTROPY + LOSS,
    "simulation": SIMULATION + SQUARED_ERROR + LOSS,
    "train step": LAYERS + SQUARED_ERROR + TRAIN_STEP,
}


def arguments(family, random):
    depth, batch, d = random.integers(2, 5), random.choice([4, 6]), random.choice([8, 12])
    normal = lambda *shape: random.normal(size=shape).astype(np.float32)
    weight = lambda *shape: normal(*shape) * float(0.7 / np.prod(shape[:-1]) ** 0.5)
    near_one = lambda: 1 + 0.1 * normal(d)
    labels = lambda *shape: random.integers(7, size=shape, dtype=np.int32)
    network = lambda layer: {"stem": weight(5, d), "layers": [layer() for _ in range(depth)], "head": weight(d, 7)}
    square = lambda *names: {name: weight(d, d) for name in names}
    bias = lambda size: {"bias": 0.3 * normal(size)}
    feed_forward = lambda: {"gain": near_one(), "up": weight(d, 20), "down": weight(20, d)}

    if family == "mlp":
        return network(lambda: feed_forward() | bias(20) | {"gate": weight(d, 20)}), normal(batch, 5), labels(batch)
    if family == "attention":
        params = network(lambda: feed_forward() | square(*"qkvo")) | {"embed": normal(7, d), "positions": weight(6, d)}
        del params["stem"]
        return params, labels(batch, 5), labels(batch, 5)
    if family == "recurrence":
        return network(lambda: square("xz", "hz", "xc", "hc") | bias(d)), normal(batch, 3, 5), normal(batch, 7)
    if family == "convolution":
        params = network(lambda: {"gain": near_one(), "kernel": weight(3, 3, d, d)} | bias(d))
        return params, normal(batch, 4, 4, 5), labels(batch)
    if family == "simulation":
        params = {"stiffness": near_one(), "mass": near_one(), "pushes": normal(3 * depth, d)}
        return params, normal(batch, d), normal(batch, d)
    params = network(lambda: square("w") | bias(d))
    m = jax.tree.map(lambda p: 0.003 * normal(*p.shape), params)
    v = jax.tree.map(lambda p: 1e-5 * (0.5 + normal(*p.shape) ** 2), params)
    return params, (m, v), np.float32(5), normal(batch, 5), normal(batch, 7)


def passages(template):
    """For each passage, its forms; for each form, its lines. A line with no mark is a passage with one form."""
    found = []
    for line in template.splitlines():
        mark, text = line[:1], line[2:]
        if mark == "+":
            found[-1][-1].append(text)
        elif mark == "|":
            found[-1].append([text])
        else:
            found.append([[text]])
    return found


def rewrite(template, random):
    """Its lines, with at least three passages in another form than the reference's."""
    choices = passages(template)
    while True:
        picks = [random.integers(1, len(forms)) if forms[1:] and random.random() < 0.6 else 0 for forms in choices]
        if np.count_nonzero(picks) >= 3:
            return [line for forms, pick in zip(choices, picks) for line in forms[pick]]


def without_slips(line):
    return SLIP.sub(lambda place: place[1].split("|")[0], line)


def plant(lines, random, dtype):
    """Put one slip into `lines`, and give the index of its line."""
    places = [(index, place) for index, line in enumerate(lines) for place in SLIP.finditer(line)]
    index, place = places[random.integers(len(places))]
    # bfloat16 rounds a factor below 1.004 to 1, which would leave no slip in the program.
    factor = 1 + 10 ** random.uniform(-2 if dtype == "bfloat16" else -3, 0)
    wrong = random.choice(place[1].split("|")[1:]).replace("FACTOR", f"{factor:.4g}")
    lines[index] = lines[index][: place.start()] + wrong + lines[index][place.end() :]
    return index


@dataclasses.dataclass
class Pair:
    """Two programs whose files are in `folder`. `line` is that of the candidate's slip, or None if it has none."""

    seed: int
    folder: Path
    family: str
    dtype: str
    sources: dict[str, list[str]]
    args: tuple
    line: int | None

    def __str__(self):
        slip = self.line and self.sources["candidate"][self.line - 1 - HEAD.count("\n")].strip()
        return f"seed {self.seed}, {self.family}, {self.dtype}, " + (f"line {self.line}: {slip}" if slip else "healthy")

    @property
    def argnums(self):
        return None if self.family == "train step" else 0

    def load(self, side, compute, wide):
        path = self.folder / f"{side}_{self.seed}_{compute}.py"
        path.write_text(HEAD.format(compute, wide) + "\n".join(self.sources[side]) + "\n")
        return runpy.run_path(str(path))["program"]

    def programs(self):
        return self.load("reference", "float32", "float32"), self.load("candidate", self.dtype, "float32")

    def results(self, program, args):
        """The leaves of a loss and its gradient, or of what a step returns."""
        whole = program if self.argnums is None else jax.value_and_grad(program)
        return [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(jax.jit(whole)(*args))]

    def true_gap(self):
        """The largest gap in 64 bits, relative to the size of its leaf."""
        with enable_x64(True):
            args = jax.tree.map(lambda x: np.asarray(x, np.float64) if x.dtype == np.float32 else x, self.args)
            right, found = (self.results(self.load(side, "float64", "float64"), args) for side in self.sources)
        return np.max([np.abs(a - b).max() / np.abs(a).max() for a, b in zip(right, found, strict=True)])

    def is_rightly_labelled(self):
        return self.true_gap() > DIFFERENT if self.line else self.true_gap() < SAME

    def is_slip(self, frame):
        return (Path(frame["file"]).name, frame["line"]) == (f"candidate_{self.seed}_{self.dtype}.py", self.line)

    def judge(self, report):
        """What a comparison's report says, and whether it points at the slip."""
        errors = [finding for finding in report.to_dict()["findings"] if finding["severity"] == "error"]
        finding = next((finding for finding in errors if finding["kind"] == "differs"), {})
        exact = any(map(self.is_slip, finding.get("frames", [])[:1]))
        return {
            "accused": bool(errors),
            "differs": bool(finding),
            "exact": exact,
            "near": exact or any(map(self.is_slip, (finding.get("suspects") or [])[:5])),
            "confirmed": bool(finding.get("confirmed")),
        }


def generate(seed, folder):
    """The families take turns. In each, half of the pairs have a slip, and a quarter of either half use bfloat16."""
    random = np.random.default_rng(seed)
    turn, index = divmod(seed, len(FAMILIES))
    family, template = list(FAMILIES.items())[index]
    dtype = "bfloat16" if (turn // 2 + index) % 4 == 0 else "float32"
    args = jax.tree.map(jnp.asarray, arguments(family, random))
    reference = [line for forms in passages(template) for line in forms[0]]
    candidate = rewrite(template, random)
    line = HEAD.count("\n") + 1 + plant(candidate, random, dtype) if (turn + index) % 2 else None
    sources = {"reference": list(map(without_slips, reference)), "candidate": list(map(without_slips, candidate))}
    return Pair(seed, Path(folder), family, dtype, sources, args, line)


if __name__ == "__main__":
    mislabelled = 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(*map(int, sys.argv[1:3])):
            pair = generate(seed, folder)
            if not pair.is_rightly_labelled():
                mislabelled += 1
                print(f"{pair}; the gap is {pair.true_gap():.1e}", flush=True)
            jax.clear_caches()
    print(f"{mislabelled} mislabelled")
    sys.exit(bool(mislabelled))
