"""Changes to a jaxpr that keep its values: without side effects, or with hooks on its derivatives."""
