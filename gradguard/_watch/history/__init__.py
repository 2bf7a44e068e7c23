"""What `watch` keeps of a run, and how it reads a step's results. All of it runs in healthy steps."""
