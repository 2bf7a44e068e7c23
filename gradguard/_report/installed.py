"""Which files belong to an installed distribution, and so are not the user's to edit.

An installer lists them in a RECORD, in a `.dist-info` folder beside the package. That holds in any folder, as after
`pip install --target`. The RECORD of an editable install lists only a link to the checkout, and none of its files.
"""

import contextlib
import csv
import functools
import os
from collections.abc import Iterable
from pathlib import Path


def recorded_package(file: str, other_folders: Iterable[str] = ()) -> str | None:
    """The installed package that a file belongs to, or None. For a script in `bin/`, it is the distribution's name.

    Args:
        other_folders: Where to look for distributions, besides the folders around the file.
    """
    paths = dict.fromkeys([os.path.abspath(file), os.path.realpath(file)])
    around = [folder for path in paths for folder in Path(path).parents]
    # An environment's scripts and data lie outside the folder that its RECORDs are in.
    site_packages = [inner for outer in around for inner in _site_packages(outer)]
    for folder in [*around, *site_packages, *map(Path, other_folders)]:
        with contextlib.suppress(OSError):
            listed = _listed_in(folder.absolute(), folder.stat().st_mtime_ns)
            if package := next((listed[path] for path in paths if path in listed), None):
                return package
    return None


def is_in_jax(file: str) -> bool:
    """Whether a file is in any copy of JAX. One that Bazel provides, or a checkout, has no RECORD."""
    folders = Path(os.path.realpath(file)).parents
    return any(folder.name == "jax" and os.path.isfile(folder / "_src" / "core.py") for folder in folders)


def _site_packages(prefix: Path) -> list[Path]:
    try:
        return [*prefix.glob("lib/python*/site-packages"), *prefix.glob("Lib/site-packages")]
    except OSError:
        return []


@functools.lru_cache(maxsize=256)
def _listed_in(folder: Path, changed_at: int) -> dict[str, str]:
    """Map each file in the RECORDs of a folder to its package. `changed_at` renews the cache after an install."""
    listed = {}
    for record in folder.glob("*.dist-info/RECORD"):
        with (
            contextlib.suppress(OSError, csv.Error),
            record.open(encoding="utf-8", errors="surrogateescape", newline="") as lines,
        ):
            for name, *_ in filter(None, csv.reader(lines)):
                if not name.endswith(".pyc"):
                    first = os.path.normpath(name).split(os.sep)[0]
                    package = record.parent.name.partition("-")[0] if first in ("", os.pardir) else first
                    listed[os.path.normpath(os.path.join(folder, name))] = package
    return listed
