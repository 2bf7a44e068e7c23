"""A report as terminal text, as a web page and as pictures."""
