"""The user's source as something to edit: its syntax, what its names stand for, and running it with edits in place."""
