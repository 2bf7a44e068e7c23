"""The verifier: is a derivative right? It asks three questions, and `verdicts.py` combines the answers.

- `formula.py`: does the derivative agree with finite differences, if both are computed in 64 bits?
- `accuracy.py`: does the derivative that the user gets, in their own dtypes, agree with that 64-bit one?
- `values.py`: do custom rules return the same values as their functions?

The two `screen_` files answer the first two on the host, for a gradient that is clearly right. `api.py` has the public
functions. The finite differences and their step sizes are in `differences.py`.
"""
