"""The TaskProlog: passes the Prolog's verdict on to one task. It runs as the job's user.

Its launcher does the same in shell, and comes here only to wait for a pending verdict, or to read
another release's. The launchers of earlier releases come here for every task, so this keeps to what
the interpreter has built in: importing os, json or typing would each add a fifth to its time.
"""

from __future__ import annotations

import _json
import posix
import time

from gpuhooks.entry.main import STOP
from gpuhooks.system.layout import REFUSAL_TOLD, Layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    Env = Mapping[str, str]
    Verdict = dict[str, Any]

_FORMAT = 1
_MAX_LINE = 2**16
_TOLD = "GPUHOOKS_TOLD"  # what the batch script's start has printed; its steps inherit it
ROCR = "ROCR_VISIBLE_DEVICES"
AFTER_ROCR = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
UNFINISHED = "the request is refused: the Prolog did not finish its work on the GPUs"
CLOCK_CONFLICT = (
    "--gpu-freq conflicts with the clock lock of gpuhooks: Slurm may override the "
    "lock for each step and remove it afterwards. Use only one of them."
)


class _Plain:
    """What the json module tells its scanner."""

    strict, object_hook, object_pairs_hook = True, None, None
    parse_float, parse_int, parse_constant = float, int, float


def task_prolog(root: str, node: str) -> int:
    env = {
        name.decode(errors="surrogateescape"): value.decode(errors="surrogateescape")
        for name, value in posix.environ.items()
    }
    verdicts = read_verdicts(Layout(root, node), env.get("SLURM_JOB_ID", ""))
    lines, status = respond(verdicts, env, node)
    if not all(line.isprintable() and len(line) < _MAX_LINE for line in lines):
        from gpuhooks.system.text import printable

        lines = [printable(line, _MAX_LINE) for line in lines]
    posix.write(1, "".join(line + "\n" for line in lines).encode())
    return status


def read_verdicts(layout: Layout, job_id: str) -> list[Verdict]:
    """One for each of the job's components on this node. A torn one counts as none."""
    scan = _json.make_scanner(_Plain())  # type: ignore[arg-type]
    while True:
        verdicts = []
        for name in sorted(posix.listdir(layout.verdicts)):
            if name.startswith(f"{job_id}."):
                try:
                    with open(f"{layout.verdicts}/{name}", "rb") as file:
                        found = scan(file.read().decode(), 0)[0]
                # Without the json module loaded, the scanner's own errors are SystemError.
                except (OSError, ValueError, StopIteration, SystemError):
                    continue
                if type(found) is dict and type(found.get("format")) is int:
                    is_newer = found["format"] > _FORMAT
                    verdicts.append(_refusing(layout, name, found["format"]) if is_newer else found)
        # A worker carries on when its Prolog is killed, and will settle in a moment.
        if not any(
            v["state"] == "pending" and time.monotonic() < v["wait_until"] for v in verdicts
        ):
            return verdicts
        for verdict in verdicts:
            if verdict["state"] == "pending" and "CUDA_MPS_PIPE_DIRECTORY" in verdict["exports"]:
                shm = posix.stat("/dev/shm")  # the worker waits to learn if it is the job's own
                _leave_once(verdict, "shm", f"{shm.st_dev}:{shm.st_ino}")
        time.sleep(0.05)


def _refusing(layout: Layout, name: str, number: int) -> Verdict:
    """Stands in for a verdict that we can't read. It changes nothing for the task, and says so."""
    why = f"{layout.verdicts}/{name} has format {number}, which needs a newer gpuhooks"
    return {
        "state": "ready", "drop": f"{layout.drop}/{name.partition('.')[2]}", "record": None,
        "node_notices": [f"{why}, so it is ignored"], "notices": [], "refusals": [],
        "numbering": [], "allocated": [], "hidden": [], "exports": {}, "locks_clocks": False,
        "summary": "never",
    }  # fmt: skip


def respond(verdicts: list[Verdict], env: Env, node: str) -> tuple[list[str], int]:
    """The lines for slurmstepd, and the exit status."""
    lines = []
    for verdict in verdicts:
        if refusals := refusals_in(verdict):
            # Once a node, and again for each later step, or it would fail with no word.
            _leave_once(verdict, REFUSAL_TOLD)
            if _leave_once(verdict, f"{REFUSAL_TOLD}-{env.get('SLURM_STEP_ID')}"):
                lines += [f"print gpuhooks: stopping the job on {node}: {why}" for why in refusals]
            return lines, STOP
    lines += _notices(verdicts, env, node)
    exports = _exports(verdicts, env)
    # sbatch passes on the variables of the job that it was run in, and so that job's daemon.
    if "/run/gpuhooks/" in env.get("CUDA_MPS_PIPE_DIRECTORY", ""):
        inherited = ("CUDA_MPS_PIPE_DIRECTORY", "GPUHOOKS_MPS")
        lines += [f"unset {name}" for name in inherited if name not in exports]
    return lines + [f"export {name}={value}" for name, value in exports.items()], 0


def refusals_in(verdict: Verdict) -> list[str]:
    if verdict["state"] == "pending" and verdict["required"]:
        return [UNFINISHED]
    return list(verdict["refusals"])


def _notices(verdicts: list[Verdict], env: Env, node: str) -> list[str]:
    job_id, _, told = env.get(_TOLD, "").partition(":")
    in_step_of_script = job_id == env.get("SLURM_JOB_ID")
    told = told if in_step_of_script else ""
    lines = []
    for verdict in verdicts:
        common = list(verdict["notices"])
        if verdict["locks_clocks"] and _asks_slurm_for_clocks(env):
            common.append(CLOCK_CONFLICT)
        speaks = in_step_of_script or env.get("SLURM_PROCID", "0") == "0"
        notices = common if speaks else []
        for notice in notices + [f"{node}: {notice}" for notice in verdict["node_notices"]]:
            if (key := key_of(notice)) not in told:
                told += "," + key
                if _leave_once(verdict, f"told-{key}"):
                    lines.append(f"print gpuhooks: {notice}")
    if told and not in_step_of_script:
        lines.append(f"export {_TOLD}={env.get('SLURM_JOB_ID')}:{told}")
    return lines


def key_of(notice: str) -> str:
    import zlib

    return f"{zlib.crc32(notice.encode(errors='replace')):08x}"


def _asks_slurm_for_clocks(env: Env) -> bool:
    # For the option of an srun, 22.05 sets only the second.
    return bool(env.get("SLURM_GPU_FREQ")) or "gpu:" in env.get("SLURMD_TRES_FREQ", "")


def _exports(verdicts: list[Verdict], env: Env) -> dict[str, str]:
    exports: dict[str, str] = {}
    shown: list[str] = []
    restrict = False
    of_task = _given_to_task(verdicts, env)
    for verdict in verdicts:
        given = [uuid for uuid in of_task if uuid in verdict["allocated"]]
        shown += [uuid for uuid in given if uuid not in verdict["hidden"]]
        if given:
            exports.update(verdict["exports"])
        # An MPS daemon numbers the GPUs in its own way, so its clients need UUIDs too.
        restrict |= bool(given and (verdict["hidden"] or "CUDA_MPS_PIPE_DIRECTORY" in exports))
    if restrict and any(verdict.get("runtime") for verdict in verdicts):
        exports |= rocm_variables(verdicts, shown, env)
    elif restrict:
        exports["CUDA_VISIBLE_DEVICES"] = ",".join(shown)
    if shown and "GPUHOOKS_MPS" in exports:  # gres/mps: a daemon for each GPU, and a client has one
        exports["CUDA_VISIBLE_DEVICES"] = shown[0]
        exports["CUDA_MPS_PIPE_DIRECTORY"] = f"{exports['GPUHOOKS_MPS']}/{shown[0][:12]}"
    if "GPUHOOKS_SIMULATOR" in exports or "GPUHOOKS_GPUS" in env:  # for `gpuhooks simulate load`
        exports["GPUHOOKS_GPUS"] = ",".join(shown)
    return exports


def rocm_variables(verdicts: list[Verdict], shown: list[str], env: Env) -> dict[str, str]:
    """By number, since a socket's partitions may have one UUID, which then selects nothing.

    ROCm numbers the GPUs that a process can open. The other variables index what ROCR leaves.
    """
    numbers: dict[str, str] = {}
    for verdict in verdicts:
        devices = verdict.get("runtime", ())
        usable = [d for d in devices if not d["file"] or posix.access(d["file"], posix.R_OK)]
        numbers |= {device["uuid"]: str(number) for number, device in enumerate(usable)}
    chosen = [numbers[uuid] for uuid in shown if uuid in numbers]
    in_order = ",".join(map(str, range(len(chosen))))
    return {ROCR: ",".join(chosen), **{name: in_order for name in AFTER_ROCR if name in env}}


def _given_to_task(verdicts: list[Verdict], env: Env) -> list[str]:
    """The GPUs that Slurm gave to this task. The caller drops any that is not the job's."""
    listed = env.get("SLURM_STEP_GPUS" if env.get("SLURM_STEP_ID") else "SLURM_JOB_GPUS", "")
    is_rocm = ROCR in env and any(verdict.get("runtime") for verdict in verdicts)
    variable = ROCR if is_rocm else "CUDA_VISIBLE_DEVICES"
    names = env.get(variable, listed)  # not under no_gpu_env, or with no GPU
    if not names:
        return []
    numbered: dict[str, str] = {}
    own: dict[str, str] = {}
    own_reachable: list[str] = []
    confined = lacks_files = False
    for verdict in verdicts:
        # Slurm numbers a task's devices from 0 among those that its cgroup lets it open. access()
        # asks the cgroup without waking the GPU.
        number, positions = 0, verdict.get("positions", ())
        for position, device in enumerate(verdict["numbering"]):
            uuid = device["uuid"] if device["uuid"] in verdict["allocated"] else ""
            lacks_files |= bool(positions) and not _exists(device["file"])
            if position in positions:
                own.setdefault(str(position), uuid)
            if device["file"] and not posix.access(device["file"], posix.R_OK):
                confined = True
                continue
            if position in positions:
                own_reachable.append(uuid)
            if uuid:
                numbered.setdefault(str(number), uuid)
            number += 1
    if lacks_files and names[0] in "0123456789":
        return _by_pairs(own, own_reachable, names.split(","), listed.split(",") if listed else [])
    if confined and variable not in env:
        return list(numbered.values())
    return [numbered.get(name, name) for name in names.split(",")]


def _by_pairs(
    own: dict[str, str], reachable: list[str], names: list[str], listed: list[str]
) -> list[str]:
    """Where some devices are not to be seen, as on a dynamic node or in a container."""
    if len(names) == len(reachable):  # its cgroup shows which it has, or it has them all
        return reachable
    if len(names) == len(own):
        names = list(own)
    elif len(names) == len(listed):
        names = listed  # these don't count from 0
    uuids = [own.get(name, name) for name in names]
    return [uuid for uuid in uuids if uuid in reachable or not reachable]


def _exists(file: str | None) -> bool:
    try:
        return bool(file and posix.stat(file))
    except OSError:
        return False


def _leave_once(verdict: Verdict, name: str, text: str = "") -> bool:
    """Whether no task on this node has left this file before."""
    try:
        flags = posix.O_WRONLY | posix.O_CREAT | posix.O_EXCL
        fd = posix.open(f"{verdict['drop']}/{name}", flags, 0o600)
        posix.write(fd, text.encode())
        posix.close(fd)
    except FileExistsError:
        return False
    except OSError:
        pass
    return True
