"""Runs a range of seeds to its end, and lists the failures by kind."""

import argparse
import collections
import sys

import jax

from .failures import FAMILIES, failures, generate
from .meshes import DEVICES

SEEDS_BETWEEN_CLEARING = 25  # compiled programs add up, until the process runs out of memory maps


def main():
    parser = argparse.ArgumentParser(prog="python -m differential", description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int, nargs="?", help="the seed after the last; without it, only the first runs")
    parser.add_argument("--only", default="", metavar="TEXT", help="run just the programs whose description has TEXT")
    options = parser.parse_args()
    if options.family == "meshes":
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", DEVICES)

    seeds = range(options.start, options.stop or options.start + 1)
    seeds = [seed for seed in seeds if options.only in repr(generate(options.family, seed))]
    by_kind = collections.defaultdict(list)
    for count, seed in enumerate(seeds, start=1):
        for failure in failures(options.family, seed):
            print(f"seed {seed}: {failure.kind}", flush=True)
            by_kind[failure.kind].append(failure)
        if count % SEEDS_BETWEEN_CLEARING == 0:
            jax.clear_caches()

    for kind, group in by_kind.items():
        print(f"\n=== {kind}\nseeds {[failure.seed for failure in group]}\n{group[0]}")
    failed = {failure.seed for group in by_kind.values() for failure in group}
    print(f"\n{len(failed)} of {len(seeds)} programs failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
