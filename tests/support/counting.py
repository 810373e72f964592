"""Measures work by counting calls, so that no test needs a clock."""

import sys


def count_calls(function, *arguments):
    """Returns how many calls, of Python and of C functions, a second call of this one makes."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    function(*arguments)
    previous = sys.getprofile()
    sys.setprofile(profile)
    try:
        function(*arguments)
    finally:
        sys.setprofile(previous)
    return count
