"""One finding of a report, and the frames of the user's code that it points to."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, cast

from . import cells
from .enums import Kind, Phase, Severity, with_plain_strings


@dataclass(frozen=True)
class Frame:
    """One call in your code.

    ```python
    def loss(x):
        return jnp.sqrt(x)

    frame = gg.explain(loss)(0.0).findings[0].frames[0]
    print(frame.place, frame.function, frame.source)
    ```

    Attributes:
        file: The path of the source file.
        line: The number of the line, from 1.
        function: The name of the function that the line is in.
        source: The text of the line, or empty if it is not known.
        span: The start and the end of the expression in `source`, as for a slice, or None.
        cell: In a notebook, the execution count of the cell that the line is in. Otherwise None.
    """

    file: str
    line: int
    function: str
    source: str = ""
    span: tuple[int, int] | None = None
    cell: int | None = field(default=None, compare=False, repr=False)

    @property
    def place(self) -> str:
        """The file's name, without its folder, and the line. In a notebook it reads `Cell In[3], line 2`.

        ```python
        frame = gg.Frame("src/model.py", 12, "loss")
        assert frame.place == "model.py:12"
        ```
        """
        return cells.place(self.file, self.line, self.cell)

    def to_dict(self) -> dict[str, Any]:
        """The frame as JSON data.

        ```python
        frame = gg.Frame("src/model.py", 12, "loss")
        assert frame.to_dict()["line"] == 12
        ```

        Returns:
            A dict with a key for each attribute, but for `cell` only in a notebook.
        """
        data = {**vars(self), "span": self.span and list(self.span)}
        if self.cell is None:
            del data["cell"]
        return data

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Frame":
        """The inverse of `to_dict`.

        ```python
        frame = gg.Frame("src/model.py", 12, "loss")
        assert gg.Frame.from_dict(frame.to_dict()) == frame
        ```

        Args:
            data: A dict with `file`, `line` and `function`, and perhaps the other attributes. Other keys are ignored.

        Returns:
            The frame.
        """
        span = data.get("span")
        place = data["file"], data["line"], data["function"]
        return cls(*place, data.get("source", ""), span and tuple(span), data.get("cell"))


@dataclass
class Finding:
    """One fault or warning.

    Text that is given for `kind`, `severity` or `phase` becomes the member of the enumeration that equals it. Any other
    text stays as it is.

    ```python
    finding = gg.explain(jnp.sqrt)(0.0).findings[0]
    assert finding.kind == gg.Kind.NONFINITE
    print(finding.cause, finding.fix)
    ```

    Attributes:
        kind: What it is about.
        cause: What happened and why, in sentences.
        fix: What to change. It may be empty.
        severity: Whether it is an error or a warning.
        title: The heading under which it is printed. If that is empty, `kind` is printed.
        phase: The pass in which it arose, if that applies.
        operation: The guilty operation as you wrote it, if there is one.
        frames: Your call stack at that operation, innermost first.
        iterations: The index in each loop around it, outermost first.
        batch_index: The index along each `vmap` around it, outermost first.
        leaves: The affected gradients or outputs, such as `params['w']`.
        input: The argument that brought the bad value in, if one did.
        details: The keys that only some kinds have. The manual's page on formats lists them.
        arrays: The whole operands of the guilty operation, if they are small. They are not stored.
    """

    kind: Kind | str
    cause: str
    fix: str = ""
    severity: Severity | str = Severity.ERROR
    title: str = ""
    phase: Phase | str | None = None
    operation: str | None = None
    frames: list[Frame] = field(default_factory=list)
    iterations: list[int] = field(default_factory=list)
    batch_index: list[int] = field(default_factory=list)
    leaves: list[str] = field(default_factory=list)
    input: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    arrays: list[Any] = field(default_factory=list, compare=False, repr=False)
    _evidence = cast(Any, None)  # set by `messages.describe`. Not a dataclass field, so neither compared nor stored

    def __setattr__(self, name: str, value: Any) -> None:
        enumeration = {"kind": Kind, "severity": Severity, "phase": Phase}.get(name)
        super().__setattr__(name, enumeration._member_for(value) if enumeration else value)

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for findings that are the same fault met again.

        ```python
        first, again = gg.Finding("nonfinite", "At step 3."), gg.Finding("nonfinite", "At step 4.")
        assert first.identity == again.identity
        ```
        """
        return self.kind, self.phase, self.input, tuple(self.frames[:1]), self.details.get("reason")

    def to_dict(self) -> dict[str, Any]:
        """The finding as a report stores it.

        ```python
        finding = gg.Finding("audit", "The labels are all 0.")
        assert finding.to_dict()["severity"] == "error"
        ```

        Returns:
            A dict of the attributes, without `arrays`, and with the keys of `details` beside the others. Members of
            gradguard's enumerations are plain strings in it.
        """
        data = {name: value for name, value in vars(self).items() if name not in ("details", "arrays", "_evidence")}
        data["frames"] = [frame.to_dict() for frame in self.frames]
        return with_plain_strings({**data, **self.details})

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Finding":
        """The inverse of `to_dict`. Unlike `Report.from_dict`, it doesn't check the data.

        ```python
        finding = gg.Finding.from_dict({"kind": "zero", "cause": "It is unused.", "mine": 1})
        assert finding.kind is gg.Kind.ZERO and finding.details == {"mine": 1}
        ```

        Args:
            data: A dict with at least `kind` and `cause`. Keys that name no attribute go into `details`.

        Returns:
            The finding.
        """
        names = {f.name for f in dataclasses.fields(cls)} - {"details", "arrays"}
        fixed = {key: value for key, value in data.items() if key in names}
        fixed["frames"] = [Frame.from_dict(frame) for frame in data.get("frames", [])]
        return cls(**fixed, details={key: value for key, value in data.items() if key not in names})
