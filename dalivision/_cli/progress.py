"""What a command says while it works."""

import sys


def show(text: str, is_milestone: bool = False) -> None:
    """A terminal gets one line that is written over. A log gets only the milestones."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text[:79]}", end="", file=sys.stderr, flush=True)
    elif is_milestone:
        print(text, file=sys.stderr, flush=True)
