"""Waits for the host and scratch memory of each form, from XLA's CUDA compiler. It needs no GPU, and times nothing.

Run it in an environment with the `cuda-compiler` dependency group.
"""

import json
import subprocess
import sys
from os import environ
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests" / "device"))

SETTINGS = {"one H100": (1, 0), "a `scan` of 100 steps": (1, 100), "sharded over 8": (8, 0)}  # devices, steps


def measure(steps):
    import adam_steps

    cells = {}
    for form in adam_steps.FORMS:
        cost = adam_steps.cost(form, steps or None)
        in_loops = f" + {cost.waits_in_loops} an iteration" if cost.waits_in_loops else ""
        cells[form] = f"{cost.waits}{in_loops}, {cost.scratch:.0f} MiB"
    for form, measured in adam_steps.WATCHED.items():
        cost = None if steps else measured()  # a watch goes around a `scan`, and not inside it
        cells[form] = f"{cost.waits}, {cost.scratch:.0f} MiB" if cost else ""
    print(json.dumps(cells))


def column(devices, steps):
    """The number of devices is fixed when JAX starts, so each column has a process of its own."""
    command, environment = [sys.executable, __file__, str(steps)], environ | {"H100_COUNT": str(devices)}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


if len(sys.argv) > 1:
    measure(int(sys.argv[1]))
else:
    columns = [column(*setting) for setting in SETTINGS.values()]
    rows = [[form, *(cells[form] for cells in columns)] for form in columns[0]]
    print("Waits for the host, and scratch on each device, of a donated Adam step with 48 MiB of parameters\n")
    for row in [["", *SETTINGS], ["---"] * (len(SETTINGS) + 1), *rows]:
        print("| " + " | ".join(row) + " |")
