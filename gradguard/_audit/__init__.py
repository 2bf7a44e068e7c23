"""`gg.audit`: checks of a model before it is trained."""
