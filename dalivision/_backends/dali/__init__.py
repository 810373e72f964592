"""What both backends use of DALI: pipelines, and the image decoder."""
