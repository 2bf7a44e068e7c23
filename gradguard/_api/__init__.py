"""The public names, in two groups that `gradguard/__init__.py` loads on first use. Importing this loads neither."""
