# What `run` and `matrix` share: a copy of the tree, the interpreters, and the checks on other versions and packages.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD work=$(mktemp -d)
trap 'jobs -p | xargs -r kill 2>/dev/null || true; rm -rf "$work"' EXIT

# What Colab has, so that installing gradguard there replaces nothing.
OLDEST=(jax==0.7.2 optax==0.2.8 chex==0.1.90 numpy==2.0.2 "rich==13.9.*")
CUDA_JAX="jax==0.12.1"

python3 -m venv "$work/tools" && "$work/tools/bin/pip" install -q uv
uv="$work/tools/bin/uv"
export UV_SYSTEM_CERTS=1

interpreter() {  # Python version
  local candidate
  # conda-forge's comes first: it is built with profile-guided optimization, and pyenv's is not.
  if command -v micromamba >/dev/null && micromamba create -qy -p "$work/python$1" -c conda-forge "python=$1" >&2; then
    echo "$work/python$1/bin/python" && return
  fi
  for candidate in "python$1" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/"$1".*/bin/python; do
    "$candidate" -c "import ensurepip, sys; print(sys.executable)" 2>/dev/null && return
  done
  "$uv" python install "$1" >&2 && "$uv" python find "$1"
}
python311=$(interpreter 3.11) python312=$(interpreter 3.12) python313=$(interpreter 3.13)

export UV_COMPILE_BYTECODE=1
install() {  # environment, requirements
  "$uv" pip install -q --python "$work/$1/bin/python" "${@:2}"
}

environment() {  # name, interpreter, requirements
  "$uv" venv -q --python "$2" "$work/$1" && install "$1" "${@:3}"
}

# The tests run in a copy of the tracked files, so that they can't lean on anything else, or leave anything behind.
mkdir "$work/tree"
git ls-files -z | xargs -0 cp --parents -t "$work/tree"
cd "$work/tree"

# Where PYTHONDONTWRITEBYTECODE is set, each process that a test starts would compile the package again.
for python in "$python311" "$python312" "$python313"; do "$python" -m compileall -q gradguard; done

# One test opens a report's page in Chromium. A worker that has compiled for minutes spends a fifth of its time in
# glibc's malloc, so the workers get tcmalloc.
ALLOCATOR=libtcmalloc_minimal.so.4
system_packages() {
  if ! command -v chromium >/dev/null || [[ $(ldconfig -p) != *"$ALLOCATOR"* ]]; then
    apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium libtcmalloc-minimal4 >/dev/null
  fi
}

PARALLEL=(-n auto --dist worksteal)  # the tests' lengths differ a lot, so an idle worker takes some over
run_tests() {  # environment, arguments
  LD_PRELOAD=$ALLOCATOR "$work/$1/bin/pytest" -q --durations 10 "${@:2}"
}

# The `test` extra may hold JAX back to a version that Flax supports. Users get the newest.
upgrade_jax() {  # environment
  install "$1" --upgrade-package jax --upgrade-package jaxlib jax jaxlib
}

# With these, custom rules and checkpoints are hijax primitives. JAX means to make them its defaults.
with_coming_defaults() {
  JAX_CUSTOM_VJP3=1 JAX_CUSTOM_JVP3=1 JAX_REMAT3=1 "$@"
}

# XLA's CUDA compiler needs no GPU. Its plugin must be of JAX's own version.
cuda_environment() {
  environment cuda "$python312" -e . pytest "$CUDA_JAX" && install cuda --no-deps --group cuda-compiler
}

compile_for_h100() {  # how many GPUs, arguments
  H100_COUNT=$1 "$work/cuda/bin/pytest" -q -p h100 tests/device/compiled_for_h100.py "${@:2}"
}

# PyTorch gets a folder of its own, which the tests of ports and pyright both look in. It comes from pip, whose
# configuration can offer the CPU build, and uv's can't.
TORCH=$work/torch/site-packages
install_torch() {
  "$work/tools/bin/pip" --python "$python311" install -q --no-compile --target "$TORCH" torch==2.13.0 2>"$work/torch.log" ||
    { cat "$work/torch.log" && false; }
}

port_tests() {  # marks, further requirements
  environment ports "$python311" -e . flax pytest pytest-xdist "${@:2}" &&
    PYTHONPATH=$TORCH run_tests ports "${PARALLEL[@]}" tests/ports -m "$1"
}

works_when_installed() (  # environment, requirement
  cd "$work" && environment "$1" "$python312" "$2" &&
    "$1/bin/gradguard" demo >/dev/null && "$1/bin/python" "$root/tests/run_page.py" "$root/README.md" >/dev/null
)

# Runs each step, also after one has failed.
run_steps() {
  local step failed=()
  for step in "$@"; do
    echo "== $step, at $SECONDS s"
    "$step" || failed+=("$step")
  done
  echo "== Done in $SECONDS s. Failed: ${failed[*]:-nothing}"
  [ ${#failed[@]} -eq 0 ]
}
