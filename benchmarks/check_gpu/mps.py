"""A private MPS daemon. It stays healthy: to kill one under its clients can wedge a real GPU."""

import os
import shutil
import subprocess

import psutil

from .node import MPS, kinds
from .table import Failed, Skip, expected, judged, same

CONFIG = MPS
CONTROL = "nvidia-cuda-mps-control"
_PIPES = "CUDA_MPS_PIPE_DIRECTORY"
_PERCENTAGES = (10, 50)


def check(node, gpu):
    if not shutil.which(CONTROL):
        raise Skip(f"{CONTROL} is not installed")
    if calls := setter_calls(node):
        raise Failed(f"not started, since on the simulator it calls {', '.join(calls)}")
    before = gpu.settings()
    commands = [f"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={p} {node.load(512)}" for p in _PERCENTAGES]
    job = node.run(*commands, loads=len(commands), mps=True)
    pids = {load.pid for load in job.loads}
    env = psutil.Process(min(pids)).environ()
    pipes = env[_PIPES]
    for load in job.loads:
        load.begin("arithmetic", 5)

    is_private = os.stat(pipes).st_mode & 0o777 == 0o700 and not pipes.startswith("/tmp/")
    yield expected("pipes are private, outside /tmp", is_private, True)
    yield expected("the job has its GPU's UUID", env["CUDA_VISIBLE_DEVICES"] == gpu.uuid, True)
    servers = _ask(pipes, "get_server_list")
    clients = set(_ask(pipes, f"get_client_list {servers[0]}")) if len(servers) == 1 else set()
    few, many = sorted(load.sms for load in job.loads)
    yield judged("SMs at 10 % and 50 %", [few, many], "", "1 to 4-7", 4 <= many / few <= 7)
    uids = [process.uids().real for process in _processes(pipes)]
    yield expected("uids of daemon and server", uids, [os.getuid()] * 2)
    yield expected("settings changed meanwhile", gpu.changed_since(before), [])

    for load in job.loads:
        load.rate()
    report = job.report()
    on_gpu = {process["pid"] for process in report["processes"] if process["gpus"]} - set(servers)
    check = same("clients in the report", on_gpu, clients, "the one server")
    yield judged(*check[:4], on_gpu == clients == pids)
    unwanted = kinds(report) & {"foreign", "leftover", "fault"}
    yield expected("foreign, leftover or fault", unwanted, set())
    yield expected("settings in the record", list(report["gpus"][0]["settings"]), [])
    left = [p.name() for p in _processes(pipes)] + ["pipes"] * os.path.exists(pipes)
    yield expected("left behind", left, [])


def setter_calls(node):
    """What the same config and request do to a simulated GPU."""
    show = 'cd "${GPUHOOKS_SIMULATOR:?}" && touch writes.log && cut -d" " -f2 writes.log'
    options = ("--simulate", "h100", "--gpu-mps")
    return node.command("run", *options, "--", "sh", "-c", show).stdout.split()


def _ask(pipes, command):
    env = {**os.environ, _PIPES: pipes}
    said = subprocess.check_output([CONTROL], input=f"{command}\n", env=env, text=True, timeout=20)
    return [int(pid) for pid in said.split()]


def _processes(pipes):
    return [
        process
        for process in psutil.process_iter(["name", "environ"])
        if process.info["name"].startswith("nvidia-cuda-mps")
        and (process.info["environ"] or {}).get(_PIPES) == pipes
    ]
