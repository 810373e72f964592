"""The tracer protocol, and the samples, masks, tracking and fallbacks that it works with."""
