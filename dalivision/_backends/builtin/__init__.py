"""The GPU backend: steps as DALI's own operators. It also runs on the CPU, where its pixels are tested."""
