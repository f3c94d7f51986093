"""A mount that keeps its callers in a state that no signal ends."""

import contextlib
import os
import select
import struct
import subprocess
import threading

import pytest

from support.mounts import _mount

_INIT = 26


@contextlib.contextmanager
def stuck(folder):
    """FUSE lets SIGKILL end a request only until its server has read it. This one reads them."""
    if not os.path.exists("/dev/fuse"):
        pytest.skip("there is no /dev/fuse")
    ending = threading.Event()

    def swallow(server):
        while not ending.is_set():
            if select.select([server], [], [], 0.05)[0] and (request := server.read(2**21)):
                _, opcode, number = struct.unpack_from("<IIQ", request)
                if opcode == _INIT:
                    server.write(struct.pack("<IiQII56x", 80, 0, number, 7, 23))

    with open("/dev/fuse", "r+b", buffering=0) as server:
        os.set_blocking(server.fileno(), False)
        options = f"fd={server.fileno()},rootmode=40000,user_id=0,group_id=0,allow_other"
        _mount("-c", "-t", "fuse", "-o", options, "test", folder, pass_fds=[server.fileno()])
        (thread := threading.Thread(target=swallow, args=[server])).start()
        try:
            yield
        finally:
            ending.set()
            thread.join()
            server.close()
            subprocess.run(["umount", "-icl", folder], check=True)
