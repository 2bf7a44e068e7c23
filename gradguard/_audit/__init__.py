"""`gg.audit`: checks of a model before it is trained.

Each check is a function, called a *detector*. To add one, write it in one of these files and list it in `DETECTORS` in
`audit.py`. It gets a `CachedSetup` and returns evidence, which `_report/messages/audit.py` puts into words.

- `lints.py`: patterns in the loss's jaxpr.
- `untrained.py`: the outputs and the loss at initialisation.
- `leaks.py`: information that passes between examples, or back in time.
- `gradients.py`: a diagnosis of the first gradient.
- `training.py`: a few steps of training.
- `whole_step.py`: the checks of `gg.audit_step`, which is in `step/`.
"""
