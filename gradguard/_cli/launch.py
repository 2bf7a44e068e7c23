"""Starts a script or a module as `python` does.

`runpy.run_path` and `runpy.run_module` come close, but they take `__main__` and `sys.argv[0]` away again at the
script's last line. Its threads and exit handlers run on after that, and may still need them, to pickle a class.
"""

import builtins
import functools
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from types import ModuleType, TracebackType
from typing import Any

# What the interpreter itself calls, by this name, for `python -m`. It runs a module in the namespace of the present
# `__main__`. It is private, but no public function gives the same error messages and tracebacks as `python -m`.
# tests/cli/test_launch.py compares the two.
_run_as_main = runpy._run_module_as_main  # pyright: ignore[reportAttributeAccessIssue]


def _new_main() -> dict[str, Any]:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return vars(main)


def _search_first(folder: str) -> None:
    """Replace the entry of `sys.path` that Python made for gradguard. Under `python -P` it makes none."""
    if not sys.flags.safe_path:
        sys.path[0] = folder


def module(name: str, arguments: list[str]) -> Callable[[], None]:
    """A function that does `python -m name arguments`."""
    sys.argv[:] = ["-m", *arguments]
    _search_first(os.getcwd())
    _new_main()
    return functools.partial(_run_as_main, name)


def script(path: str, arguments: list[str]) -> Callable[[], None]:
    """A function that does `python path arguments`."""
    sys.argv[:] = [path, *arguments]
    file = os.path.join(os.getcwd(), path)
    try:
        os.stat(file)
    except OSError as error:
        print(f"{sys.executable}: can't open file {file!r}: [Errno {error.errno}] {error.strerror}", file=sys.stderr)
        sys.exit(2)
    namespace = _new_main()
    if pkgutil.get_importer(file) is not None:  # a folder or a zip file, with a `__main__.py` in it
        if sys.flags.safe_path:
            sys.path.insert(0, file)
        _search_first(file)
        return functools.partial(_run_as_main, "__main__", alter_argv=False)
    _search_first(os.path.dirname(os.path.realpath(file)))
    return functools.partial(_run_file, file, namespace)


def _run_file(file: str, namespace: dict[str, Any]) -> None:
    if file.endswith(".pyc"):
        loader = importlib.machinery.SourcelessFileLoader("__main__", file)
        code: Any = loader.get_code("__main__")
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", file)
        code = compile(loader.get_data(file), file, "exec", dont_inherit=True)
    namespace.update(__file__=file, __cached__=None, __loader__=loader)
    exec(code, namespace)


def hide_from_traceback() -> None:
    """Leave gradguard's own frames out of the traceback of the exception that is about to end the script."""
    hook = sys.excepthook  # the script may have set its own

    def without_runner(kind: type[BaseException], error: BaseException, entry: TracebackType | None) -> None:
        shown = entry
        while entry:
            if entry.tb_frame.f_globals.get("__name__") in (__name__, f"{__package__}.run"):
                shown = entry.tb_next
            entry = entry.tb_next
        hook(kind, error.with_traceback(shown), shown)

    sys.excepthook = without_runner
