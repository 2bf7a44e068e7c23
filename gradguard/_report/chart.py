"""The data of a picture in a report. `display/pictures.py` draws it."""
