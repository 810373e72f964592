"""Where pictures are computed."""
