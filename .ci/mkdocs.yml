site_name: gradguard
docs_dir: ../docs
site_dir: ../site
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - language-model.md
  - nan.md
  - fixes.md
  - safe.md
  - gradient-size.md
  - wrong.md
  - precision.md
  - testing.md
  - guard-and-monitor.md
  - watch.md
  - devices.md
  - libraries.md
  - Reference:
      - reference/api.md
      - reference/cli.md
      - reference/formats.md
      - reference/extending.md
      - reference/limits.md
      - reference/figures.md
  - For contributors:
      - architecture.md
      - contributing.md
