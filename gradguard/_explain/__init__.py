"""`gg.explain`, `gg.gradient_flow` and `gg.simulate_precision`: a diagnosis on request."""
