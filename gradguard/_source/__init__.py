"""The user's source code: which line an operation came from, and what is written there."""
