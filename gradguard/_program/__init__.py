"""The jaxpr toolkit: tracing, source lines, data flow, the interpreter, replay and widening."""
