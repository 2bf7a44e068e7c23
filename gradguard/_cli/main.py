"""The arguments of the commands `run`, `fix`, `audit`, `show` and `demo`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from .._report import Report, printable
from .._report.storage.files import write_text
from .patching.allowed import ALLOW_OPTION
from .stored_reports import read_report


def _output_path(text: str) -> Path:
    """An argparse `type` for a file to write. A missing folder is refused at once, and not after a long run."""
    if not Path(text).resolve().parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder for the file {text!r} doesn't exist")
    # Absolute, since a script may change folder. Not resolved, since /dev/stdout may lead to a pipe with no name.
    return Path(text).absolute()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradguard", description="Checked gradients for JAX.")
    parser.add_argument("--version", action="version", version=metadata.version("gradguard"))
    commands = parser.add_subparsers(dest="command", required=True)
    saving = argparse.ArgumentParser(add_help=False)
    saving.add_argument("--json", type=_output_path, metavar="FILE", help="save the report as JSON")
    saving.add_argument("--html", type=_output_path, metavar="FILE", help="save the report as a page")

    starting = argparse.ArgumentParser(add_help=False, parents=[saving])
    starting.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    running = argparse.ArgumentParser(add_help=False, parents=[starting])
    running.add_argument("--allow", **ALLOW_OPTION)

    run = commands.add_parser("run", parents=[running], help="run an unmodified script with its gradients checked")
    run.add_argument("--pdb", action="store_true", help="open a debugger at the fault, with its operands")
    run.add_argument("--keep-going", action="store_true", help="report faults without stopping the script")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")

    fix = commands.add_parser("fix", parents=[running], help="run a script, and print the proven fix for its fault")
    fix.add_argument("--write", action="store_true", help="also apply the fix to the files")
    fix.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments, or a JSON report")

    audit = commands.add_parser("audit", parents=[starting], help="find a script's train step, and audit it")
    for name, metavar, text in [
        ("--step", "NAME", "the train step, such as update or Trainer.update"),
        ("--frozen", "LEAF", "a part of the names of leaves that are meant not to move"),
        ("--skip", "CHECK", "a check to leave out"),
    ]:
        audit.add_argument(name, action="append", default=[], metavar=metavar, help=f"{text}; may be repeated")
    audit.add_argument("--loss", metavar="OUTPUT", help="the result that is the loss, such as output[1]['nll']")
    audit.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")

    showing = commands.add_parser("show", parents=[saving], help="print a capture or a JSON report")
    showing.add_argument("file")
    showing.add_argument("--path", action="store_true", help="also list each line from the guilty one to the output")

    commands.add_parser("demo", parents=[saving], help="catch, explain and fix a NaN gradient")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command in ("run", "fix", "audit") and not options.script and not options.module:
        parser.error(f"{options.command} needs a script, or -m and a module")

    def save(report: Report) -> None:
        for path, text in ((options.json, report.to_json), (options.html, report.to_html)):
            if path:
                write_text(path, text())

    # These are imported only when they are chosen: the demo imports JAX, which `run` must leave to the script.
    if options.command == "run":
        from .run import run

        run(options, save)
    elif options.command == "fix":
        from .fix import fix

        fix(options, save)
    elif options.command == "audit":
        from .audit import audit

        audit(options, save)
    elif options.command == "demo":
        from .demo import demo

        save(demo())
    else:
        try:
            report = read_report(options.file)
            report.show(path=options.path)
            save(report)
        except (OSError, ValueError) as error:
            sys.exit(printable(f"gradguard: {error}"))
