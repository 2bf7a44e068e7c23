"""A failing step's arguments and report, in a file: a zip of one JSON manifest and each array's raw bytes."""

import contextlib
import itertools
import json
import math
import os
import tempfile
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._program.calls import Call, is_array
from .._report import Report, check_version
from .._settings import settings
from .delivery import warn

FORMAT, VERSION = "gradguard-capture", 1
SUFFIX = ".gradguard"

_counter = itertools.count()
_warned: set[Any] = set()


def _encode(value: Any, arrays: list[np.ndarray]) -> dict[str, Any]:
    """A pytree as JSON. A node of the user's own class keeps its name and its children, but not its code."""
    if is_array(value):
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        arrays.append(np.asarray(jax.random.key_data(value) if is_key else value))
        node = {"type": "array", "index": len(arrays) - 1, "dtype": arrays[-1].dtype.name, "shape": arrays[-1].shape}
        return node | ({"key": str(jax.random.key_impl(value))} if is_key else {})
    if value is None or type(value) in (bool, int, str):
        return {"type": "plain", "value": value}
    if type(value) in (float, complex):
        return {"type": type(value).__name__, "value": repr(value)}
    if type(value) in (list, tuple):
        return {"type": type(value).__name__, "items": [_encode(item, arrays) for item in value]}
    if type(value) is dict and all(type(key) in (str, int) for key in value):
        return {"type": "dict", "keys": sorted(value), "items": [_encode(value[key], arrays) for key in sorted(value)]}
    children, tree = jax.tree.flatten_with_path(value, is_leaf=lambda child: child is not value)
    if jax.tree_util.treedef_is_leaf(tree) and children and children[0][1] is value:
        return {"type": "opaque", "name": type(value).__qualname__}
    keys, items = (
        [jax.tree_util.keystr(path) for path, _ in children],
        [_encode(child, arrays) for _, child in children],
    )
    return {"type": "node", "name": type(value).__qualname__, "keys": keys, "items": items}


def save(path: Path, args: Any, kwargs: Any, report: Report) -> None:
    """Write a capture. The file appears whole or not at all."""
    arrays: list[np.ndarray] = []
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "report": report.to_dict(),
        "call": _encode((args, kwargs), arrays),
    }
    with _atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest))
        for i, array in enumerate(arrays):
            with archive.open(f"arrays/{i}", "w", force_zip64=True) as member:
                member.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


@contextlib.contextmanager
def _atomic(path: Path) -> Any:
    """A file that gets its name once complete. On Linux it has none until then, so even a kill leaves nothing."""
    try:
        descriptor, temporary = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o644), None
    except (AttributeError, OSError):
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
            if temporary is None:
                folder = os.open(path.parent, os.O_RDONLY)
                try:
                    os.link(f"/proc/self/fd/{descriptor}", path.name, dst_dir_fd=folder, follow_symlinks=True)
                finally:
                    os.close(folder)
        if temporary:
            os.replace(temporary, path)
    finally:
        if temporary:
            Path(temporary).unlink(missing_ok=True)


def save_fault(make_call: Callable[[], Call], report: Report) -> None:
    """Capture a fault as the settings ask. Whatever stands in the way is a warning, once."""
    folder = settings.capture_dir
    assert folder is not None
    try:
        call = make_call()
        size = sum(x.size * x.dtype.itemsize for x in call.arrays if is_array(x))
        folder.mkdir(parents=True, exist_ok=True)
        if len(list(folder.glob("*" + SUFFIX))) >= settings.max_captures:
            raise OSError(f"it already holds max_captures={settings.max_captures} captures")
        if size > settings.max_capture_bytes:
            raise OSError(f"the arguments take {size} bytes, above max_capture_bytes={settings.max_capture_bytes}")
        path = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{next(_counter)}{SUFFIX}"
        save(path, *call.arguments(call.arrays), report)
        report.findings[0].details["capture"] = str(path)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        if folder not in _warned:
            _warned.add(folder)
            warn(f"No capture was written to {folder}: {error}. Training goes on, and this is not said again.")


@dataclass(frozen=True)
class Capture:
    """A loaded capture: `gg.explain(loss)(*capture.args, **capture.kwargs)` replays it."""

    report: Report
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


_NOTHING: Any = object()


def _decode(node: dict[str, Any], archive: zipfile.ZipFile, like: Any) -> Any:
    kind = node["type"]
    if kind == "array":
        dtype, member = jnp.dtype(node["dtype"]), archive.getinfo(f"arrays/{node['index']}")
        if member.file_size != math.prod(node["shape"]) * dtype.itemsize or member.compress_type != zipfile.ZIP_STORED:
            raise zipfile.BadZipFile("an array does not have the size that the manifest gives")
        array = np.frombuffer(archive.read(member), dtype).reshape(node["shape"])
        if "key" in node:
            return jax.random.wrap_key_data(array, impl=node["key"])
        return jnp.asarray(array) if jax.dtypes.canonicalize_dtype(dtype) == dtype else array
    if kind in ("plain", "float", "complex"):
        return {"float": float, "complex": complex, "plain": lambda value: value}[kind](node["value"])
    if kind == "opaque":
        return None if like is _NOTHING else like
    items = node["items"]
    if like is _NOTHING or like is None:
        children = [_decode(item, archive, _NOTHING) for item in items]
        return {"list": list, "tuple": tuple}.get(kind, lambda xs: dict(zip(node["keys"], xs)))(children)
    parts, tree = jax.tree.flatten(like, is_leaf=lambda child: child is not like)
    if len(parts) != len(items) or (parts and parts[0] is like):
        raise ValueError(
            f"like= has a {type(like).__name__} where the capture has a {node.get('name', kind)} of {len(items)} parts."
        )
    return tree.unflatten([_decode(item, archive, part) for item, part in zip(items, parts)])


def load_capture(path: str | os.PathLike[str], like: tuple[Any, ...] | None = None) -> Capture:
    """Read a capture. No code is stored in one, and none runs.

    Args:
        path: A file written under `gg.configure(capture_dir=...)`.
        like: Positional arguments of the same structure, needed to rebuild classes such as Equinox modules. Their
            arrays are ignored, and None will do for a plain argument. Without it, such objects load as dicts.
    """
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            raise ValueError(f"{path} is not a gradguard capture.")
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read("manifest.json")) if "manifest.json" in archive.namelist() else {}
            if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
                raise ValueError(f"{path} is not a gradguard capture.")
            check_version(path, manifest["version"], VERSION)
            args, kwargs = _decode(manifest["call"], archive, _NOTHING if like is None else (tuple(like), None))
            return Capture(Report.from_dict(manifest["report"]), args, kwargs)
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
