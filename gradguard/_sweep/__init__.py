"""`gg.sweep`: a function's value and gradient over a range of inputs."""
