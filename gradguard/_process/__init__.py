"""Everything that affects the whole process, and not just one call. Importing this does none of it."""
