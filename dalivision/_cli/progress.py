"""What a command says while it works."""

import sys


def show(text: str, is_milestone: bool = False) -> None:
    """Prints progress to stderr: on a terminal as one line that is overwritten, and else only milestones."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text[:79]}", end="", file=sys.stderr, flush=True)
    elif is_milestone:
        print(text, file=sys.stderr, flush=True)
