"""A job whose forked loaders share memory and read a file. It prints what the kernel says it needs.

python loaders.py LOADERS SHARED_MIB CPU_S SECONDS [FILE]

Each loader computes for CPU_S. All stay until SECONDS have passed since they were all there.
"""

import mmap
import os
import re
import sys
import time


def cpu_s_in(output):
    """The sum of all that a shell's `times` has printed."""
    return sum(60 * int(m) + float(s) for m, s in re.findall(r"(\d+)m([\d.]+)s", output))


def needs_mib_in(output):
    return float(re.search(r"needs (\S+)", output)[1])


def pss_mib(pid):
    with open(f"/proc/{pid}/smaps_rollup") as file:
        return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", file.read()))) / 1024


def read_part(path, part, parts):
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size // parts
        for at in range(part * size, (part + 1) * size, 2**18):
            os.pread(file.fileno(), 2**18, at)


def main(loaders, shared_mib, cpu_s, seconds, path=None):
    loaders, third = int(loaders), int(shared_mib) * 2**20 // 3
    inherited = b"x" * (2 * third)
    in_shmem = mmap.mmap(-1, third)
    in_shmem.write(memoryview(inherited)[:third])
    (done, say_done), (go, say_go), pids = os.pipe(), os.pipe(), [os.getpid()]
    for loader in range(loaders):
        if pid := os.fork():
            pids.append(pid)
            continue
        os.close(say_go)
        if path:
            read_part(path, loader, loaders)
        while time.process_time() < float(cpu_s):
            sum(range(1000))
        os.close(say_done)
        os.read(go, 1)
        os._exit(0)
    os.close(say_done)
    until = time.monotonic() + float(seconds)
    os.read(done, 1)
    print("needs", sum(map(pss_mib, pids)), flush=True)
    time.sleep(max(0, until - time.monotonic()))
    os.close(say_go)
    sys.exit(max(os.wait()[1] for _ in range(loaders)) > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
