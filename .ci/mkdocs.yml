site_name: gradguard
docs_dir: ../docs
site_dir: ../site
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            docstring_options:
              warn_missing_types: false
nav:
  - Start: index.md
  - NaN and inf: nan.md
  - What lies behind a NaN: roots.md
  - Fixes: fixes.md
  - Safe primitives and repair: safe.md
  - Zero gradients: zero.md
  - Vanishing and exploding: exploding.md
  - Wrong gradients: wrong.md
  - Lost digits: precision.md
  - Guards, impacts and chaos: simulations.md
  - Before a run: before.md
  - During a run: during.md
  - Where a run went wrong: watch.md
  - Many devices: devices.md
  - GPUs and TPUs: accelerators.md
  - Command line: cli.md
  - Notebooks: notebooks.md
  - Inside libraries: libraries.md
  - MuJoCo MJX: mjx.md
  - Diffrax and Optimistix: solvers.md
  - NumPyro and BlackJAX: samplers.md
  - Keras: keras.md
  - Extending: extending.md
  - Coming from other tools: migrating.md
  - Limits: limits.md
  - Figures: figures.md
  - Stored formats: formats.md
  - API: api.md
  - Architecture: architecture.md
