"""Taking a user's call apart into arrays and the rest, and tracing it without changing anything."""
