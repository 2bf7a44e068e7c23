"""From a family and a seed to the ways in which its checked program fails."""

import dataclasses
import functools
import random
import traceback

from .arrays import ArrayProgram
from .compare import faulty_differences, healthy_differences
from .forms import FORMS, Form
from .meshes import MeshProgram
from .observe import observe
from .training import TrainingProgram

FAMILIES = {"arrays": ArrayProgram.draw, "meshes": MeshProgram.draw}
FAMILIES |= {library: functools.partial(TrainingProgram.draw, library) for library in ("linen", "nnx", "equinox")}


@dataclasses.dataclass(frozen=True)
class Failure:
    family: str
    seed: int
    kind: str
    details: str

    def __str__(self):
        program = generate(self.family, self.seed)
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(program).items())
        return f"python -m differential {self.family} {self.seed}\n{fields}\n{self.kind}: {self.details}"


def generate(family, seed):
    return FAMILIES[family](random.Random(f"{family} {seed}"))


def summary(error):
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:60]}"


def differences(program):
    """The first difference of each kind. An exception is a difference too, so that a range of seeds runs to its end."""
    try:
        plain = None if program.fault else observe(program, Form(), program.calls)
    except Exception as error:
        return {f"the plain program raises {summary(error)}": traceback.format_exc()}
    try:
        checked = observe(program, FORMS[program.form](program.policy), 1 if program.fault else program.calls)
    except Exception as error:
        return {f"raises {summary(error)}": traceback.format_exc()}
    found = {}
    if program.fault:
        pairs = faulty_differences(checked, program.policy)
    else:
        pairs = healthy_differences(checked, plain, program.dtype)
    for kind, details in pairs:
        found.setdefault(kind, details)
    return found


def failures(family, seed):
    return [Failure(family, seed, kind, details) for kind, details in differences(generate(family, seed)).items()]
