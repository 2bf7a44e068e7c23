"""`gg.compare`: its answers on generated pairs, its cost on distilgpt2, and how its time grows.

python compare.py pairs [N]                             # or, split over processes:
python compare.py pairs 100 --save a.jsonl
python compare.py pairs 100 --start 100 --save b.jsonl
python compare.py merge a.jsonl b.jsonl
python compare.py gpt2                                  # needs the `gpt2` extra
python compare.py scaling
"""

import argparse
import dataclasses
import functools
import itertools
import json
import linecache
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from common import ROOT, apart, peak_megabytes, seconds, table

import gradguard as gg

sys.path.append(str(ROOT / "tests" / "compare"))  # this file's name hides that folder's
from generated_pairs import generate  # noqa: E402

TOLERANCES = [0.0, *np.logspace(-9, 0, 37).tolist()]


def least_atols(pair, programs):
    """For each of the rtols, the least atol with which `allclose` passes every leaf."""
    right, found = (np.concatenate([x.ravel() for x in pair.results(program, pair.args)]) for program in programs)
    return [float(np.max(np.abs(found - right) - rtol * np.abs(right))) for rtol in TOLERANCES]


def try_pair(pair):
    programs = pair.programs()
    record = {"pair": str(pair), "dtype": pair.dtype, "slip": bool(pair.line), "failure": None}
    start = time.perf_counter()
    try:
        record |= pair.judge(gg.compare(*programs, argnums=pair.argnums)(*pair.args))
    except Exception as error:  # counts as a miss or as a false alarm
        record |= dict.fromkeys(["differs", "exact", "near", "confirmed"], False)
        record |= {"accused": True, "failure": repr(error)[:200]}
    return record | {"seconds": time.perf_counter() - start, "atols": least_atols(pair, programs)}


def mistake(record):
    if record["failure"]:
        return f"raised {record['failure']}"
    if not record["slip"]:
        return "false alarm" if record["accused"] else None
    if not record["differs"]:
        return "missed"
    if record["exact"]:
        return None
    if record["confirmed"]:
        return "confirmed at a wrong line"
    return "a later suspect" if record["near"] else "not among the suspects"


def mistakes(records, flags):
    """The misses and the false alarms."""
    return sum(r["slip"] and not flags(r) for r in records), sum(not r["slip"] and flags(r) for r in records)


def allclose_mistakes(records, tolerance):
    rtol, atol = tolerance
    return mistakes(records, lambda r: not r["atols"][TOLERANCES.index(rtol)] <= atol)


def best_tolerance(records):
    return min(itertools.product(TOLERANCES, repeat=2), key=lambda both: sum(allclose_mistakes(records, both)))


def summarise(records):
    groups = {"all": records} | {name: [r for r in records if r["dtype"] == name] for name in ("float32", "bfloat16")}
    overall, verdicts, lines = best_tolerance(records), [], []
    for name, group in groups.items():
        slips, own = [r for r in group if r["slip"]], best_tolerance(group)
        counts = [
            mistakes(group, lambda r: r["differs"] if r["slip"] else r["accused"]),
            allclose_mistakes(group, overall),
            allclose_mistakes(group, own),
        ]
        cells = ["{}, {}".format(*count) for count in counts]
        verdicts.append([name, len(slips), len(group) - len(slips), *cells, "{:.1e}, {:.1e}".format(*own)])
        found = [sum(r[key] for r in slips) for key in ("exact", "near", "confirmed")]
        lines.append([name, len(slips), *found, sum(r["confirmed"] and not r["exact"] for r in slips)])
    table(
        "Misses, false alarms. The tolerances of `allclose` are the best in hindsight",
        ["", "slips", "healthy", "`gg.compare`", "`allclose`, one tolerance", "the row's own", "its rtol, atol"],
        verdicts,
    )
    table(
        f"The slip's line. The median comparison took {statistics.median(r['seconds'] for r in records):.1f} s",
        ["", "slips", "exact", "within five suspects", "confirmed", "confirmed at a wrong line"],
        lines,
    )
    print()
    for record in filter(mistake, records):
        print(f"{mistake(record)}: {record['pair']}")


def pairs(count, start, save):
    records = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(start, start + count):
            records.append(record := try_pair(generate(seed, folder)))
            print(f"{record['seconds']:5.1f} s  {mistake(record) or 'right'}: {record['pair']}", file=sys.stderr)
            if save:
                save.write_text("".join(json.dumps(record) + "\n" for record in records))
            jax.clear_caches()
    summarise(records)


def merge(files):
    summarise([json.loads(line) for file in files for line in file.read_text().splitlines()])


def timed_comparison(reference, candidate, *args):
    """The seconds, and how far it got: "same", "differs", or "named" or "confirmed" for the line marked as the slip."""
    start = time.perf_counter()
    report = gg.compare(reference, candidate)(*args)
    elapsed = time.perf_counter() - start
    errors = [finding for finding in report.to_dict()["findings"] if finding["severity"] == "error"]
    if not errors:
        return elapsed, "same"
    if not any(linecache.getline(f["file"], f["line"]).endswith("# slip\n") for f in errors[0]["frames"][:1]):
        return elapsed, errors[0]["kind"]
    return elapsed, "confirmed" if errors[0].get("confirmed") else "named"


def measure_gpt2(what):
    from distilgpt2 import HEADS, batch, loss, normalise, pretrained

    def slipped_block(block, x):
        q, k, v = jnp.split(block.qkv(normalise(x, block.ln_1)).reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
        q = q / 8.008  # slip
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
        weights = jax.nn.softmax(scores, where=jnp.tri(x.shape[1], dtype=bool))
        x = x + block.out(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))
        return x + block.down(jax.nn.gelu(block.up(normalise(x, block.ln_2))))

    def candidate(model, tokens):
        blocks = list(model.blocks)
        blocks[3] = functools.partial(slipped_block, blocks[3])
        return loss(dataclasses.replace(model, blocks=blocks), tokens)

    if what == "step":
        return seconds(jax.jit(jax.value_and_grad(loss)), pretrained(), batch()), "none"
    return timed_comparison(loss, candidate, pretrained(), batch())


def gpt2():
    (_, _, plain), (elapsed, answer, peak) = (apart(__file__, "one", "gpt2", what) for what in ("step", "compare"))
    table(
        "distilgpt2, batch of 2 × 64 tokens, with the queries of one layer 0.1% too small",
        ["seconds", "answer", "peak MB", "peak MB of a step", "ratio"],
        [[float(elapsed), answer, round(float(peak)), round(float(plain)), float(peak) / float(plain)]],
    )


def measure_layers(size, faulty):
    def reference(weights, x):
        for up, down in weights:
            h = x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-5)
            x = x + 0.1 * (jax.nn.silu(h @ up) @ down)
        return jnp.mean(x**2)

    def candidate(weights, x):
        for i, (up, down) in enumerate(weights):
            h = jnp.einsum("bd,df->bf", x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5), up)
            if faulty and i == 3 * size // 4:
                h = 1.01 * h  # slip
            x += jnp.einsum("bf,fd->bd", h * jax.nn.sigmoid(h), down) / 10
        return jnp.vdot(x, x) / x.size

    random = np.random.default_rng(0)
    normal = lambda *shape: jnp.asarray(random.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    weights = [(normal(32, 64), normal(64, 32)) for _ in range(size)]
    return timed_comparison(reference, candidate, weights, normal(8, 32))


def measure_scan(size, faulty):
    def reference(weight, inputs):
        def step(h, x):
            h = 0.9 * h + 0.1 * jnp.tanh(h @ weight + x)
            return h, jnp.mean(h**2)

        return jax.lax.scan(step, jnp.zeros_like(inputs[0]), inputs)[1].mean()

    def candidate(weight, inputs):
        def step(h, both):
            t, x = both
            target = jnp.tanh(x + jnp.einsum("bi,io->bo", h, weight))
            if faulty:
                target = jnp.where(t >= 3 * size // 4, 1.01 * target, target)  # slip
            h += (target - h) / 10
            return h, h

        states = jax.lax.scan(step, jnp.zeros_like(inputs[0]), (jnp.arange(size), inputs))[1]
        return jnp.square(states).mean()

    random = np.random.default_rng(0)
    weight, inputs = random.normal(size=(32, 32)) / 8, random.normal(size=(size, 8, 32))
    return timed_comparison(reference, candidate, jnp.asarray(weight, jnp.float32), jnp.asarray(inputs, jnp.float32))


def scaling():
    rows, arrow = [], " → ".join
    for kind, label, sizes in (("layers", "layers", ("4", "40")), ("scan", "iterations of a scan", ("100", "1000"))):
        for health in ("faulty", "healthy"):
            times, answers, peaks = zip(*(apart(__file__, "one", kind, health, size) for size in sizes))
            (t0, t1), (m0, m1) = map(float, times), map(float, peaks)
            costs = [f"{t0:.1f} → {t1:.1f}", t1 / t0, f"{m0:.0f} → {m1:.0f}", m1 / m0]
            rows.append([f"{label}, {health}", arrow(sizes), arrow(answers), *costs])
    table("Ten times the size", ["", "size", "answer", "seconds", "ratio", "peak MB", "ratio"], rows)


def one(kind, what, size):
    if kind == "gpt2":
        result = measure_gpt2(what)
    else:
        result = {"layers": measure_layers, "scan": measure_scan}[kind](size, faulty=what == "faulty")
    print(*result, peak_megabytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)

    def command(run, about):
        added = commands.add_parser(run.__name__, help=about)
        added.set_defaults(run=run)
        return added.add_argument

    option = command(pairs, "misses and false alarms on generated pairs, beside those of allclose")
    option("count", type=int, nargs="?", default=200)
    option("--start", type=int, default=0, help="the first seed")
    option("--save", type=Path, help="a file for the results, which `merge` reads")
    command(merge, "the tables of `pairs`, from saved results")("files", type=Path, nargs="+")
    command(gpt2, "time and memory to find a slip of one part in a thousand in distilgpt2")
    command(scaling, "time and memory at ten times the layers or iterations")
    option = command(one, "a single measurement of `gpt2` or `scaling`, in this process")
    option("kind", choices=["gpt2", "layers", "scan"])
    option("what", choices=["step", "compare", "faulty", "healthy"])
    option("size", type=int, nargs="?")
    options = vars(parser.parse_args())
    options.pop("run")(**options)


if __name__ == "__main__":
    main()
