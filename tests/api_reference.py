"""Writes docs/reference/api.md from the public docstrings. Run it as `python tests/api_reference.py`."""

import dataclasses
import fnmatch
import inspect
import re
import textwrap

from public_names import Public, public_objects
from support import ROOT

PAGE = ROOT / "docs" / "reference" / "api.md"

# Each public name must match one of these patterns. A class's methods and properties follow it.
SECTIONS = {
    "Checking": "checked checked_grad checked_value_and_grad wait configure Status check check_*",
    "Diagnosing": "explain gradient_flow simulate_precision tree_stats load_capture Capture",
    "Reports": "Report Finding Kind Severity Phase Frame Table Chart GradientError GradientWarning",
    "Verifying": "verify_grad verify_jacobian Verification LeafCheck Verdict",
    "Comparing": "compare save_fingerprints ForeignReference",
    "Repairing": "stabilize in_float64 bypass clip_gradient scale_gradient safe_* EighResult SVDResult",
    "Training": "watch WatchedStep guard GuardState SkipReason monitor MonitorState probe Record sinks.*",
    "Audits and sweeps": "audit audit_step Setup Outcome OutcomeStatus sweep Sweep SweepClass",
    "Assertions for tests": "testing.*",
    "Extending": "extend.*",
}

INTRODUCTION = """\
<!-- Generated from the docstrings by `python tests/api_reference.py`. Edit those, and run it again. -->

# API

The examples assume `import gradguard as gg`, `jax`, `jax.numpy as jnp`, `numpy as np` and `optax`.
`gradguard.torch` needs PyTorch, and has [a page of its own](../pytorch.md)."""

EXAMPLE = re.compile(r"^```python\n.*?^```\n*", re.MULTILINE | re.DOTALL)
DOCSTRING_SECTION = re.compile(r"^(Args|Other Parameters|Attributes|Returns|Raises):\n((?:    .*\n?)+)", re.MULTILINE)


def slug(heading: str) -> str:
    """The anchor that GitHub gives a heading."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def signature(name: str, public: Public) -> str:
    """The call with its defaults. Annotations are left out, since many are aliases that a user can't look up."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(public.value).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    text = f"gg.{name}{inspect.Signature(parameters)}"
    text = re.sub(r"<factory>|<function .*? at 0x\w+>", "...", text)  # defaults that have no literal
    text = re.sub(r"<\w+\.\w+: ('.*?')>", r"\1", text)  # a member of an enumeration equals its text
    return "```py\n" + textwrap.fill(text, 110, subsequent_indent="    ", break_on_hyphens=False) + "\n```"


def as_markdown(section: re.Match[str]) -> str:
    """A Google-style section, such as `Args:`, as a list or a paragraph."""
    title, body = section[1], textwrap.dedent(section[2])
    if title == "Returns":
        return f"**Returns:** {body}"
    items = re.sub(r"^(\S+)( \(.*?\))?:", r"- `\1`\2:", body, flags=re.MULTILINE)
    return f"**{title}:**\n\n" + items.replace("\n    ", "\n  ")


def heading(name: str, public: Public) -> str:
    # "class" keeps the anchors of `sweep` and `Sweep` apart.
    return f"class `{name}`" if inspect.isclass(public.value) else f"`{name}`"


def entry(name: str, public: Public, is_member: bool) -> str:
    text = inspect.getdoc(public.value) or ""
    if is_member:
        text = EXAMPLE.sub("", text)  # the class's own example is enough
    parts = [f"{'####' if is_member else '###'} {heading(name, public)}"]
    is_callable = dataclasses.is_dataclass(public.value) if inspect.isclass(public.value) else not public.is_property
    if is_callable:
        parts.append(signature(name, public))
    return "\n\n".join([*parts, DOCSTRING_SECTION.sub(as_markdown, text).strip()])


def render() -> str:
    objects = public_objects()
    owner = lambda name: name.rpartition(".")[0]
    top_level = [name for name in objects if owner(name) not in objects]
    contents, body = ["| Topic | Names |", "|---|---|"], []
    for title, patterns in SECTIONS.items():
        names = [name for pattern in patterns.split() for name in sorted(fnmatch.filter(top_level, pattern))]
        links = ", ".join(f"[`{name}`](#{slug(heading(name, objects[name]))})" for name in names)
        contents.append(f"| {title} | {links} |")
        body.append(f"## {title}")
        for name in names:
            body.append(entry(name, objects[name], is_member=False))
            body += [entry(member, objects[member], is_member=True) for member in objects if owner(member) == name]
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
