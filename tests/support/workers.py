"""A hook's worker goes on for a moment after the hook has returned."""

import os
import time

from gpuhooks.system import files
from gpuhooks.system.proc import is_running


def wait_for_workers(folder):
    """Until they have started the sampler, filed records and written the log, or have died."""
    deadline = time.monotonic() + 120 * float(os.environ.get("GPUHOOKS_TEST_SLOWNESS", "1"))
    while any(is_running(*map(int, name.split(".")[:2])) for name in files.names_in(folder)):
        assert time.monotonic() < deadline, "gave up waiting for a hook's worker"
        time.sleep(0.005)
