"""The process-wide settings."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax

# The seconds for a diagnosis that the user calls, such as `explain`, if they have set no budget. It is long, since a
# large model takes minutes to compile and they can press Ctrl-C. It only ends a diagnosis that nobody is watching.
DEFAULT_BUDGET_ON_REQUEST = 1800.0


class _DefaultSeconds(float):
    """NonFiniteFlags a `time_budget` that the user didn't choose. The mark survives `configure(**configure(...))`."""


# These change what a step compiles to. JAX doesn't know of them, so its caches are cleared when they change.
_SWITCHES = ("enabled", "report_in_loops")


@dataclasses.dataclass
class Settings:
    enabled: bool = os.environ.get("GRADGUARD", "").strip().lower() not in ("off", "0", "false", "no")
    time_budget: float = _DefaultSeconds(120)
    max_host_bytes: int = 2 << 30
    max_history_bytes: int = 4 << 30
    report_in_loops: bool = False
    capture_dir: Path | None = None
    max_captures: int = 5
    max_capture_bytes: int = 1 << 30


settings = Settings()


def budget_on_request() -> float:
    """The seconds for a diagnosis that the user calls, such as `explain`. A checked step's gets `time_budget`."""
    return DEFAULT_BUDGET_ON_REQUEST if isinstance(settings.time_budget, _DefaultSeconds) else settings.time_budget


def raises_own_failures() -> bool:
    """Whether an error inside a diagnosis is raised, and not just reported. The tests set this variable."""
    return os.environ.get("_GRADGUARD_RAISE_FAILURES") == "1"


def treats_cpu_as_accelerator() -> bool:
    """Whether a CPU's programs are compiled and stopped as a GPU's are. The tests set this, to run without a GPU."""
    return os.environ.get("_GRADGUARD_AS_ACCELERATOR") == "1"


def configure(**changes: Any) -> dict[str, Any]:
    """Change process-wide settings, and return the values that they had.

    ```python
    before = gg.configure(enabled=False)   # the off switch, as is GRADGUARD=off
    assert jnp.isinf(gg.checked_grad(jnp.sqrt)(0.0))   # nothing is raised
    gg.configure(**before)
    ```

    Args:
        **changes: New values for any of the settings below.

    Other Parameters:
        enabled (bool): When false, checks and probes leave exactly JAX's own program. Changing it clears JAX's
            caches, so that steps which are already compiled follow.
        time_budget (float): Seconds that one diagnosis may take, or `math.inf`. Until it is set, that of a checked
            step gets 120, and one that you call, such as `explain` or `audit`, gets 1,800.
        max_host_bytes (int): A jitted step with larger arguments sends only counts to the host, and is not
            replayed. Read when the step is compiled. Default 2 GiB.
        max_history_bytes (int): The host memory in which each `watch` keeps snapshots and batches, in each process.
            Read at a step's first call. Default 4 GiB.
        report_in_loops (bool): On a GPU or TPU, report faults and records from inside a compiled loop, as a CPU
            does, and not when it ends. The device then waits for the host in each iteration. Changing it clears
            JAX's caches too. Default False.
        capture_dir (str | Path | None): A folder in which each explained fault saves its arguments and report.
        max_captures (int): No capture is written to a folder that holds this many. Default 5.
        max_capture_bytes (int): Larger arguments are not captured. Default 1 GiB.

    Returns:
        The earlier value of each setting that was given. Pass them back to undo the change.

    Raises:
        TypeError: For an unknown setting, or a switch that is not True or False.
        ValueError: For a limit that is not a positive number.
    """
    known = vars(settings)
    for name, value in changes.items():
        if name not in known:
            raise TypeError(f"configure() has no setting {name!r}. The settings are: {', '.join(known)}.")
        if name in _SWITCHES:
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, but got {value!r}.")
        elif name == "capture_dir":
            changes[name] = None if value is None else Path(value)
        elif isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
            raise ValueError(f"{name} must be a positive number, but got {value!r}.")
    before = {name: known[name] for name in changes}
    known.update(changes)
    if any(before[name] != known[name] for name in _SWITCHES if name in before):
        jax.clear_caches()
    return before
