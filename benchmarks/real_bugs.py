"""How many real bugs in released packages gradguard locates and cures: python benchmarks/real_bugs.py [CASE.py ...]

Each bug is tried as a user meets it, with the package installed, and as its maintainer does, with its source in the
working folder. It needs `uv`, and keeps an environment for each bug in the temporary folder.
"""

import ast
import collections
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import ROOT, table

TOLERANCE = 0.02  # of the gradient's largest entry

# Each of these runs in a bug's environment, after START, and prints JSON.
START = """
import json, runpy, jax, jax.flatten_util
jax.config.update("jax_enable_x64", {x64})
case = runpy.run_path("case.py")
loss, (params, *rest) = case["loss"], case["make_args"]()
flat, unflatten = jax.flatten_util.ravel_pytree(jax.tree.map(lambda x: jax.numpy.asarray(x, float), params))
"""
GRADIENT = "print(json.dumps(jax.jit(jax.grad(lambda x: loss(unflatten(x), *rest)))(flat).tolist()))"
DIFFERENCES = """
at = jax.jit(lambda x: loss(unflatten(x), *rest))
print(json.dumps([float(at(flat.at[i].add(1e-5)) - at(flat.at[i].add(-1e-5))) / 2e-5 for i in range(flat.size)]))
"""
EXPLAIN = """
import gradguard
report = gradguard.explain(loss, verify=True)(params, *rest)
print(json.dumps([report.to_dict()["findings"], report.patch()]))
"""


class Bug:
    def __init__(self, path):
        self.path = path
        assignments = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.Assign)]
        values = {ast.unparse(node.targets[0]): node.value for node in assignments}
        names = ["PACKAGE", "FIXED", "JAX", "NEEDS", "CULPRIT", "KINK", "X64"]
        self.labels = {name: ast.literal_eval(values[name]) if name in values else None for name in names}
        self.is_in_jax = self.labels["PACKAGE"].startswith("jax==")
        self.has_fix = bool(self.labels["FIXED"]) and not self.is_in_jax
        self.home = Path(tempfile.gettempdir(), "gradguard-real-bugs", path.stem)
        self.python = self.home / "bin/python"

    def install(self):
        subprocess.run(["uv", "venv", "-q", "--allow-existing", "--python", sys.executable, self.home], check=True)
        needs = ["-r", ROOT / "pyproject.toml", f"jax=={self.labels['JAX']}", "numpy<2.4", *self.labels["NEEDS"]]
        installs = [needs, ["--no-deps", self.labels["PACKAGE"]]]
        if self.has_fix:
            installs.append(["--no-deps", "--target", self.home / "fixed", self.labels["FIXED"]])
        for arguments in installs:
            subprocess.run(["uv", "pip", "install", "-q", "--python", self.python, *arguments], check=True)

    def run(self, code, folder, first=(), x64=False):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*first, folder, ROOT]))}
        command = [self.python, "-P", "-c", START.format(x64=x64 or self.labels["X64"]) + code]
        done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    def is_named_by(self, finding):
        if self.is_in_jax:  # JAX's own functions are reported at the user's call
            return bool(finding["frames"])
        frames = finding["frames"] + finding.get("library_frames", [])
        places = {(frame["file"], frame["function"].split(".")[-1]) for frame in frames}
        return any(path.endswith(file) and name == own for path, name in places for file, own in self.labels["CULPRIT"])

    def outcome(self, is_maintainer, folder):
        shutil.copy(self.path, folder / "case.py")
        if is_maintainer:
            package = Path(self.labels["CULPRIT"][0][0]).parts[0]
            shutil.copytree(next(self.home.glob(f"lib/*/site-packages/{package}")), folder / package)
        findings, patch = self.run(EXPLAIN, folder)
        errors = [finding for finding in findings if finding["severity"] == "error"]
        if not errors or not self.is_named_by(errors[0]):
            return "not located" if errors else "missed"
        if not patch:
            return "located"

        # A maintainers' fix may itself drop a term of the gradient, so the differences of its loss count too.
        fixed = [self.home / "fixed"] if self.has_fix else []
        truths = [self.run(GRADIENT, folder, fixed)] if fixed else []
        truths.append(self.run(DIFFERENCES, folder, fixed, x64=True))
        subprocess.run(["git", "apply"], cwd=folder, input=patch, text=True, check=True)
        gradient = np.array(self.run(GRADIENT, folder))
        is_close = any(np.abs(gradient - truth).max() <= TOLERANCE * np.abs(truth).max() for truth in truths)
        if not (np.isfinite(gradient).all() and (is_close or self.labels["KINK"])):
            return "wrong patch"
        return "located" if is_maintainer and "gradguard" in patch else "cured"


def main(paths):
    counts = collections.defaultdict(collections.Counter)
    for bug in map(Bug, paths):
        bug.install()
        for role in ["user"] if bug.is_in_jax else ["user", "maintainer"]:
            with tempfile.TemporaryDirectory() as folder:
                outcome = bug.outcome(role == "maintainer", Path(folder).resolve())
            counts[bug.path.parent.name, role][outcome] += 1
            print(f"{bug.path.stem:40}{role:12}{outcome}", flush=True)
    rows = []
    for key, count in counts.items():
        located = count["located"] + count["cured"] + count["wrong patch"]
        rows.append(
            [*key, count.total(), count.total() - count["missed"], located, count["cured"], count["wrong patch"]]
        )
    table("Real bugs", ["set", "as", "bugs", "detected", "located", "cured", "wrong patches"], rows)


if __name__ == "__main__":
    main([Path(name).resolve() for name in sys.argv[1:]] or sorted(ROOT.glob("tests/real_bugs/*/*.py")))
