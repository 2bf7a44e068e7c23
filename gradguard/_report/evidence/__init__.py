"""What a diagnosis has established, as typed data. `messages/` turns each of these into a `Finding`.

A diagnosis composes no sentence. For `jnp.sqrt(x)` at 0 it hands over, roughly:

    NonFinite(Symptom("Inf", leaves=["x"]), MadeByOperation(Place("jnp.sqrt", frames), Phase.BACKWARD, "sqrt", ...))

Sentences that belong to one operation, such as why a logarithm fails, come from the registry in `_ops`, and pass
through here as text. Nothing here refers to a jaxpr, so evidence can be copied and pickled with its report.
"""
