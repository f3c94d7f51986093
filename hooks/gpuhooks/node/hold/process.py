"""The process that keeps a hold's memory. It tells the command how that went, in one line."""

from __future__ import annotations

import os
import signal
import time

from gpuhooks.hardware.vendors import open_reserver
from gpuhooks.node.hold.terms import Terms
from gpuhooks.slurm.membership import HOLD_NAME
from gpuhooks.system.errors import EXPECTED

READY = "ready"
_LOOK_EVERY_S = 30  # a sleep does not count the time that a workstation is suspended


def main(*arguments: str) -> int:
    terms = Terms.parse(*arguments)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with open("/proc/self/comm", "w") as name:  # before the GPU lists it under another
        name.write(HOLD_NAME)
    try:
        open_reserver(terms.simulator, only=terms.uuid).reserve(terms.memory_mib)
    except EXPECTED as error:
        print(error)
        return 1
    print(READY, flush=True)  # fails, and so ends the hold, if the command has been killed
    nothing = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(nothing, stream)
    while (left := terms.until - time.time()) > 0:
        time.sleep(min(left, _LOOK_EVERY_S))
    return 0
