"""`make test` takes a sample of the dearest cases, to stay quick. `make test-long` takes all."""

import itertools
import os

IS_LONG = bool(os.environ.get("GPUHOOKS_TEST_LONG"))


def kill_steps(first, every):
    return itertools.count(1) if IS_LONG else itertools.count(first, every)
