"""`gradguard run`, `gradguard show` and `gradguard demo`."""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from .._report import Report, printable


def _output(suffix: str) -> Callable[[str], Path]:
    def path(text: str) -> Path:
        if not Path(text).resolve().parent.is_dir():
            raise argparse.ArgumentTypeError(f"the folder for the {suffix} file {text!r} doesn't exist")
        return Path(text).resolve()

    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradguard", description="Checked gradients for JAX.")
    parser.add_argument("--version", action="version", version=metadata.version("gradguard"))
    commands = parser.add_subparsers(dest="command", required=True)
    saving = argparse.ArgumentParser(add_help=False)
    saving.add_argument("--json", type=_output("JSON"), metavar="FILE", help="save the report as JSON")
    saving.add_argument("--html", type=_output("HTML"), metavar="FILE", help="save the report as a page")

    run = commands.add_parser("run", parents=[saving], help="run an unmodified script with its gradients checked")
    run.add_argument("--pdb", action="store_true", help="open a debugger at the fault, with its operands")
    run.add_argument("--keep-going", action="store_true", help="report faults without stopping the script")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")

    show = commands.add_parser("show", parents=[saving], help="print a capture or a JSON report")
    show.add_argument("file", type=Path)
    show.add_argument("--path", action="store_true", help="also list each line from the culprit to the output")

    commands.add_parser("demo", parents=[saving], help="catch, explain and fix a NaN gradient")
    return parser


def save(report: Report, options: argparse.Namespace) -> None:
    for path, text in ((options.json, report.to_json), (options.html, report.to_html)):
        if path:
            path.write_text(text(), encoding="utf-8")


def _show(options: argparse.Namespace) -> None:
    with open(options.file, "rb") as file:
        is_capture = file.read(2) == b"PK"
    if is_capture:
        from .._diagnose.stats import tree_stats
        from .._runtime.capture import load_capture

        capture = load_capture(options.file)
        report = capture.report
        report.tables += [
            tree_stats(tree, name) for name, tree in (("args", capture.args), ("kwargs", capture.kwargs)) if tree
        ]
    else:
        report = Report.from_json(options.file.read_bytes())
    report.show(path=options.path)
    save(report, options)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "run":
        from .run import run

        if not options.script and not options.module:
            parser.error("run needs a script, or -m and a module")
        return run(options, lambda report: save(report, options))
    if options.command == "demo":
        from .demo import demo

        return save(demo(), options)
    try:
        return _show(options)
    except (OSError, ValueError) as error:
        sys.exit(printable(f"gradguard: {error}"))
