"""RNG state, samplers, and the compiled loop that draws a whole batch's parameters."""
