"""XLA's CUDA compiler, aimed at H100s that aren't there. It compiles and measures; nothing is run or autotuned.

It needs the `cuda-compiler` dependency group, and must be imported before JAX starts a backend. H100_COUNT sets the
number of devices. JAX has no public way to do this, so some of its private functions are replaced.
"""

import importlib.util
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

COUNT = int(os.environ.get("H100_COUNT", "1"))
(_TOOLKIT,) = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={COUNT} --xla_gpu_cuda_data_dir={_TOOLKIT}"

import jax  # noqa: E402
import numpy as np  # noqa: E402
from jax._src import compiler  # noqa: E402
from jax._src.interpreters import mlir  # noqa: E402
from jax.experimental import topologies  # noqa: E402

_NAME = '"NVIDIA H100 80GB HBM3"'
_CHIP = {
    "name": _NAME,
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "driver_version": '"13.0.0"',
    "runtime_version": '"12.8.0"',
    "compile_time_toolkit_version": '"12.8.0"',
    "dnn_version": '"9.10.0"',
}
_TARGET = (
    f"gpu_device_info {{ {' '.join(f'{key}: {value}' for key, value in _CHIP.items())} }} "
    f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} device_description_str: {_NAME}'
)

DEVICES = topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology=f"1x1x{COUNT}").devices
MESH = jax.sharding.Mesh(np.array(DEVICES), "data")

# As on a machine with GPUs. A client that only compiles can't hold Python callbacks, which leave the program the same.
jax.default_backend = lambda: "gpu"
mlir.ModuleContext.get_backend = lambda self, optional=False: None
_compile = compiler.backend_compile_and_load
compiler.backend_compile_and_load = lambda *args: _compile(*args[:4], [])


def array(shape, dtype=np.float32, spec=(), mesh=MESH):
    """The type of an array on the H100s."""
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))


class Cost(NamedTuple):
    """What a healthy run of a program takes.

    Attributes:
        waits: The conditionals outside any CUDA graph and any loop. The host waits for the predicate of each.
        waits_in_loops: Those that stand in a loop's body, and are waited for in each iteration.
        scratch: MiB on each device, besides the arguments and the results.
        text: The optimised program.
    """

    waits: int
    waits_in_loops: int
    scratch: float
    text: str


def _count_waits(thunks):
    """Read XLA's listing of what the host launches, in which a nested thunk is indented under its owner."""
    waits, around = [0, 0], []
    for indent, kind in re.findall(r"^( *)\d+: (k\w+)", thunks, re.MULTILINE):
        around = [(depth, outer) for depth, outer in around if depth < len(indent)]
        owners = {outer for _, outer in around}
        if kind == "kConditional" and not owners & {"kCommandBuffer", "kConditional"}:
            waits["kWhile" in owners] += 1
        around.append((len(indent), kind))
    return waits


def cost(jitted, *args):
    with tempfile.TemporaryDirectory() as folder:
        compiled = jitted.lower(*args).compile({"xla_dump_to": folder, "xla_gpu_enable_triton_gemm": False})
        listings = sorted(Path(folder).glob("*thunk_sequence*.txt"), key=lambda path: "after" in path.name)
        waits = _count_waits(listings[-1].read_text())  # the last is from after CUDA graphs were formed
    return Cost(*waits, compiled.memory_analysis().temp_size_in_bytes / 2**20, compiled.as_text())
