"""The compiled parts of drawing."""
