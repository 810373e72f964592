"""The GPU lowering: steps as DALI's own operators. It also runs on the CPU, where it is tested."""
