"""Detection on the device, the callback, and the way a report reaches the user."""
