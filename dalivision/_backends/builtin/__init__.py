"""Steps as DALI's own operators, on a GPU or on the CPU."""
