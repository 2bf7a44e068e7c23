"""These tests need PyTorch, which the README's command doesn't install. `.ci/run` has an environment for them."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["*"]
