"""Every use of JAX that goes beyond its documented API, or that differs between its versions."""
