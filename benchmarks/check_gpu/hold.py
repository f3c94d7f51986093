"""`hold`, and how `ps` and a job see one."""

import getpass
import time

from .findings import WASTE
from .node import kinds, until
from .table import Skip, expected, judged, same

_CONTEXT_MIB = 1024  # at most


def check(node, gpu):
    if gpu.node_has_mig:
        raise Skip("a GPU of this node is in MIG mode")
    if any(hold["user"] == getpass.getuser() for hold in node.json("hold", "--list")):
        raise Skip("you have a hold already")
    try:
        yield from _holds(node, gpu)
    finally:
        node.command("hold", "--release", "--gpu", gpu.uuid)


def _holds(node, gpu):
    def ask(mib, duration):
        return "hold", "--gpu", gpu.uuid, "--memory", f"{mib}M", "--for", duration

    no_room_for_a_context = int(gpu.query("memory.free")) - 32
    done = node.command(*ask(no_room_for_a_context, "5s"), statuses=(0, 1))
    yield expected("too much is refused", done.returncode == 1 and "less" in done.stderr, True)

    mib = gpu.total_mib * 3 // 8
    (made,) = node.json(*ask(mib, "1m"))
    pid, used = made["pid"], gpu.processes()
    yield same("GPU number", str(made["nvml_index"]), gpu.index, "nvidia-smi")
    fits = 0 <= used.get(pid, 0) - made["memory_mib"] < _CONTEXT_MIB and made["memory_mib"] == mib
    theirs = f"{used.get(pid)} (nvidia-smi)"
    yield judged("memory", f"{made['memory_mib']} MiB", theirs, f"+{_CONTEXT_MIB} MiB", fits)
    again, listed = node.json(*ask(mib, "1m")), node.json("hold", "--list", "--gpu", gpu.uuid)
    yield expected("repeating changes nothing", again == listed == [made], True)
    rows = [row for row in node.json("ps") if row["kind"] == "hold" and row["gpus"] == [gpu.uuid]]
    yield same("`ps` PID:MiB", {r["pid"]: r["gpu_memory_mib"] for r in rows}, used, "nvidia-smi")

    report = node.run("sleep 3", fast=True).report()
    yield expected("a job beside it", kinds(report) & (WASTE - {"idle"}), {"foreign"})
    named = [found["pid"] for found in report["findings"] if found.get("hold")]
    yield same("the finding's hold", named, list(used), "nvidia-smi")

    node.command("hold", "--release", "--gpu", gpu.uuid)
    yield expected("on the GPU after --release", gpu.processes(), {})
    (made,) = node.json(*ask(512, "4s"))
    was_there = made["pid"] in gpu.processes()
    until(lambda: not gpu.processes())
    yield expected("it expires", was_there and 0 <= time.time() - made["until"] < 3, True)
