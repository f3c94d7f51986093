"""`make test` takes a sample of the dearest cases, to stay quick. `make test-long` takes all."""

import collections
import itertools
import os

IS_LONG = bool(os.environ.get("GPUHOOKS_TEST_LONG"))


def kill_steps(first, every):
    return itertools.count(1) if IS_LONG else itertools.count(first, every)


def left_out(items):
    """The tests marked `long`, but for so many of each one's first cases."""
    seen, found = collections.Counter(), set()
    for item in () if IS_LONG else items:
        if marker := item.get_closest_marker("long"):
            seen[item.function] += 1
            if seen[item.function] > marker.kwargs.get("but", 0):
                found.add(item)
    return found
