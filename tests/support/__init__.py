"""What the tests share: inputs, oracles, the CUDA stand-in, and scripts that run in other processes."""

from pathlib import Path

SUPPORT = Path(__file__).parent
STORED = SUPPORT / "stored"  # written by releases, and never to be written again
