"""`gradguard run`, `gradguard fix`, `gradguard show` and `gradguard demo`."""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from .._report import Report, printable
from .._report.storage.files import write_text
from .._report.storage.reading import MAX_JSON_BYTES
from .patching.allowed import ALLOW_OPTION


def _output(suffix: str) -> Callable[[str], Path]:
    def path(text: str) -> Path:
        if not Path(text).resolve().parent.is_dir():
            raise argparse.ArgumentTypeError(f"the folder for the {suffix} file {text!r} doesn't exist")
        # Absolute, since a script may change folder. Not resolved, since /dev/stdout may lead to a pipe with no name.
        return Path(text).absolute()

    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradguard", description="Checked gradients for JAX.")
    parser.add_argument("--version", action="version", version=metadata.version("gradguard"))
    commands = parser.add_subparsers(dest="command", required=True)
    saving = argparse.ArgumentParser(add_help=False)
    saving.add_argument("--json", type=_output("JSON"), metavar="FILE", help="save the report as JSON")
    saving.add_argument("--html", type=_output("HTML"), metavar="FILE", help="save the report as a page")

    running = argparse.ArgumentParser(add_help=False, parents=[saving])
    running.add_argument("--allow", **ALLOW_OPTION)

    run = commands.add_parser("run", parents=[running], help="run an unmodified script with its gradients checked")
    run.add_argument("--pdb", action="store_true", help="open a debugger at the fault, with its operands")
    run.add_argument("--keep-going", action="store_true", help="report faults without stopping the script")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")

    fix = commands.add_parser("fix", parents=[running], help="run a script, and print the proven fix for its fault")
    fix.add_argument("--write", action="store_true", help="also apply the fix to the files")
    fix.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    fix.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments, or a JSON report")

    show = commands.add_parser("show", parents=[saving], help="print a capture or a JSON report")
    show.add_argument("file", type=Path)
    show.add_argument("--path", action="store_true", help="also list each line from the culprit to the output")

    commands.add_parser("demo", parents=[saving], help="catch, explain and fix a NaN gradient")
    return parser


def save(report: Report, options: argparse.Namespace) -> None:
    for path, text in ((options.json, report.to_json), (options.html, report.to_html)):
        if path:
            write_text(path, text())


def _capture_report(path: Path) -> Report:
    """A capture's report, with the statistics of its arguments."""
    import jax

    from .._delivery.capture import load_capture
    from .._device.stats import tree_stats

    def measurable(leaf: Any) -> Any:
        """A Python integer, such as a seed, may be too long for a JAX array."""
        return None if isinstance(leaf, int) and abs(leaf) >= 2**31 else leaf

    capture = load_capture(path)
    for name, tree in (("args", capture.args), ("kwargs", capture.kwargs)):
        if tree:
            capture.report.tables.append(tree_stats(jax.tree.map(measurable, tree), name))
    return capture.report


def _show(options: argparse.Namespace) -> None:
    with open(options.file, "rb") as file:
        start = file.read(2)
        if start == b"PK":
            report = _capture_report(options.file)
        else:
            # With `start`, this is just enough of a huge file to have it refused.
            report = Report.from_json(start + file.read(MAX_JSON_BYTES))
    report.show(path=options.path)
    save(report, options)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command in ("run", "fix") and not options.script and not options.module:
        parser.error(f"{options.command} needs a script, or -m and a module")
    if options.command == "fix":
        from .fix import fix

        return fix(options, lambda report: save(report, options))
    if options.command == "run":
        from .run import run

        return run(options, lambda report: save(report, options))
    if options.command == "demo":
        from .demo import demo

        return save(demo(), options)
    try:
        return _show(options)
    except (OSError, ValueError) as error:
        sys.exit(printable(f"gradguard: {error}"))
