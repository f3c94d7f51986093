"""A simulated node's state, in files, so that every process sees the same GPUs."""

from __future__ import annotations

import contextlib
import fcntl
import fnmatch
import json
import os
import time
from collections.abc import Iterable, Iterator

from gpuhooks.hardware.device import TIMINGS, Simulation, Timing
from gpuhooks.hardware.simulator import ills, physics
from gpuhooks.hardware.simulator.faults import Fault, Faults, Refused
from gpuhooks.hardware.simulator.identity import Identity, bus_id
from gpuhooks.hardware.simulator.physics import Load, State
from gpuhooks.system import files, schema
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.errors import Failure, InputError

_UNKNOWN_UUID = "GPU-????????-????-????-????-????????????"


def _has_memory(pid: int) -> bool:
    """A zombie has none, and has let go of the GPU."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/statm") as file:
        return not file.read().startswith("0 ")
    return False


class Node(Identity):
    def __init__(self, simulation: Simulation) -> None:
        super().__init__(simulation)
        self._decoded: tuple[bytes, Faults] | None = None
        self._met: dict[str, int] = {}  # how many calls each fault has fitted
        found = self._described()
        if not self._is_this(found):
            self._create()
        # The account that made the node plays root: it alone may change settings.
        self.privileged = os.stat(self.folder).st_uid == os.geteuid()
        if found != simulation and self.privileged:
            self._save("node.json", simulation)

    @classmethod
    def at(cls, folder: str) -> Node:
        return cls(schema.loads(Simulation, files.read(f"{folder}/node.json", 2**16)))

    def _described(self) -> Simulation | None:
        with contextlib.suppress(FileNotFoundError):
            return schema.loads(Simulation, files.read(f"{self.folder}/node.json", 2**16))
        return None

    def _is_this(self, found: Simulation | None) -> bool:
        """Another timing is no reason to make the GPUs anew."""
        return bool(found and replace(found, timing=self.simulation.timing) == self.simulation)

    def _create(self) -> None:
        files.make_folder(self.folder)
        with self._locked():
            if self._is_this(self._described()):
                return
            os.chmod(files.make_folder(f"{self.folder}/loads"), 0o1777)
            for index, card in enumerate(self.cards):
                state = physics.default_state(card.model, time.monotonic())
                state.persistence = int(self.simulation.persistence)
                self._save_state(index, state)
                if self.is_amd:
                    files.make_folder(f"{self.folder}/dri")
                else:
                    self.publish(index, is_known=self.simulation.persistence)
                files.write(self.device_file(index), "", mode=0o644)
            self._save("faults.json", Faults())
            files.write(self.simulation.kernel_log, "", mode=0o644)
            for name in ("clients", "driver.lock"):
                self._save(name, None)
            self._save("node.json", self.simulation)

    def publish(self, index: int, *, is_known: bool) -> None:
        """The driver learns a GPU's UUID only when the GPU is first attached."""
        text = (
            f"Model: \t\t {self.cards[index].model.name}\n"
            f"GPU UUID: \t {self.uuids[index] if is_known else _UNKNOWN_UUID}\n"
            f"Bus Location: \t {bus_id(index)}\n"
            f"Device Minor: \t {self.minors[index]}\n"
            "GPU Excluded:\t No\n"
        )
        folder = files.make_folder(f"{self.proc}/gpus/{bus_id(index)}")
        files.write(f"{folder}/information", text, mode=0o644)

    def open(self, name: str) -> int:
        """A client holds a shared lock on the file of each GPU that it has attached."""
        return os.open(f"{self.folder}/{name}", os.O_RDONLY | os.O_CREAT, 0o644)

    def _save(self, name: str, value: object) -> None:
        files.write(f"{self.folder}/{name}", schema.dumps(value), mode=0o644)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        fd = os.open(f"{self.folder}/lock", os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield
        finally:
            os.close(fd)

    def state(self, index: int) -> State:
        return State(**json.loads(self._read(f"gpu{index}.json")))

    def _save_state(self, index: int, state: State) -> None:
        self._save(f"gpu{index}.json", {k: v for k, v in vars(state).items() if v is not None})

    def _read(self, name: str) -> bytes:
        """Only the node's maker writes these files, so they need none of the care that loads do."""
        fd = os.open(f"{self.folder}/{name}", os.O_RDONLY)
        try:
            return os.read(fd, 2**16)
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def changing(self, index: int) -> Iterator[State]:
        """Yield a GPU's state with its energy up to date, and save it afterwards."""
        with self._locked():
            loads = list(self._loads(index))
            # An idle GPU's power hardly changes, so hooks are spared the trail.
            has_trail = loads and self.cards[index].model.power_is_mean
            state, trail = self._advanced(index, loads, with_trail=bool(has_trail))
            yield state
            if has_trail:
                recent = [span for span in trail if span[0] > state.energy_at - physics.MEAN_S]
                self._save(f"trail{index}.json", recent[-500:])
            self._save_state(index, state)
            for path, load in loads:
                if load.end is not None and load.end <= state.energy_at:
                    files.remove(path)

    def _advanced(
        self, index: int, loads: Iterable[tuple[str, Load]], *, with_trail: bool = False
    ) -> tuple[State, physics.Trail]:
        state, trail = self.state(index), []
        if with_trail:
            with contextlib.suppress(FileNotFoundError):  # it has had no load yet
                saved = json.loads(self._read(f"trail{index}.json"))
                trail = [span for span in saved if span[0] <= state.energy_at]
        model = self.cards[index].model
        trail += physics.advance(model, state, [load for _, load in loads], time.monotonic())
        return state, trail

    def mean_power_mw(self, index: int) -> float:
        return physics.mean_mw(self._advanced(index, self._loads(index), with_trail=True)[1])

    def energy_mj(self, index: int) -> int:
        loads = list(self._loads(index))
        if not (self.privileged and loads):
            return int(self._advanced(index, loads)[0].energy_mj)
        with self.changing(index) as state:  # saved, so that a killed load can't take energy back
            return int(state.energy_mj)

    def limited_s(self, index: int) -> float:
        return self._advanced(index, self._loads(index))[0].limited_s or 0

    def loaded(self) -> list[int]:
        """The GPUs that may have a load."""
        names = {name.partition("-")[0] for name in files.names_in(f"{self.folder}/loads")}
        return [index for index in range(len(self.cards)) if str(index) in names]

    def running(self, index: int) -> list[Load]:
        return [load for _, load in self._loads(index) if load.end is None]

    def _loads(self, index: int) -> Iterator[tuple[str, Load]]:
        for name in files.names_in(f"{self.folder}/loads"):
            if not name.startswith(f"{index}-"):
                continue
            path = f"{self.folder}/loads/{name}"
            with contextlib.suppress(OSError, ValueError):  # any user can write here
                load = schema.loads(Load, files.read(path, 2**16))
                if load.end is None and not (load.outlives or _has_memory(load.pid)):
                    load.end = load.seen  # killed
                if load.work in physics.WORK:
                    yield path, load

    def save_load(self, index: int, load: Load) -> None:
        load.seen = time.monotonic()
        self._save(f"loads/{index}-{load.pid}-{load.start}", load)

    def faults(self) -> Faults:
        text, decoded = self._read("faults.json"), self._decoded
        if decoded is None or decoded[0] != text:
            decoded = self._decoded = text, schema.loads(Faults, text)
        return decoded[1]

    def faults_for(self, name: str, index: int | None, told: Faults | None = None) -> list[Fault]:
        """`told` spares a call a second read of the file."""
        fits = str.__eq__ if name == "attach" else fnmatch.fnmatchcase
        faults = (told or self.faults()).faults
        return [f for f in faults if f.gpu in (None, index) and fits(name, f.call)]

    def _is_due(self, fault: Fault) -> bool:
        key = repr(fault)
        met = self._met[key] = self._met.get(key, 0) + 1
        strikes, since = divmod(met, fault.every)
        return not since and (fault.times is None or strikes <= fault.times)

    def inject(self, name: str, index: int | None, told: Faults | None = None) -> list[Fault]:
        """Fail, hang or dawdle as the faults say. Return all that strike this call."""
        told = told or self.faults()
        if index is not None and (index in told.lost or index in told.missing):
            raise Refused(told.lost.get(index, ills.OFF_THE_BUS))
        faults = [fault for fault in self.faults_for(name, index, told) if self._is_due(fault)]
        for fault in faults:
            if fault.effect == "error":
                raise Refused(fault.code)
            time.sleep(fault.seconds)
            while fault.effect == "hang" and fault in self.faults_for(name, index):
                time.sleep(0.02)
        return faults

    def raise_xid(self, index: int, xid: int, mig: int = 0) -> None:
        """As the driver does, it goes to the kernel log and to those who listen."""
        self.log_kernel(f"NVRM: Xid (PCI:{bus_id(index)[:-2]}): {xid}, pid=1, name=simulated")
        with self.changing(index) as state:
            state.xids = [*(state.xids or []), [xid, mig]]

    def log_kernel(self, text: str, priority: int = 4, at_s: float | None = None) -> None:
        """Add a record as /dev/kmsg gives it. What a process writes there has a priority from 8."""
        at_us = round(1e6 * (boot_time() if at_s is None else at_s))
        with open(self.simulation.kernel_log, "a") as log:
            log.write(f"{priority},{log.tell()},{at_us},-;" + text.replace("\n", "\\x0a") + "\n")

    def sicken(self, index: int, ill: str, value: int | None = None) -> None:
        """Give a GPU one of `ills.ILLS`. A value such as 0 takes it away again."""
        if self.is_amd and ill not in ills.OF_AMD:
            raise InputError(f"a simulated AMD GPU can have only {', '.join(ills.OF_AMD)}")
        value = ills.ILLS[ill].typical if value is None else value
        told = self.faults()
        if ill == "xid":
            self.raise_xid(index, value)
        elif ill == "lost":
            lost = {gpu: code for gpu, code in {**told.lost, index: value}.items() if code}
            self._save("faults.json", replace(told, lost=lost))
        elif ill == "missing":
            missing = {*told.missing, index} if value else {*told.missing} - {index}
            self._save("faults.json", replace(told, missing=sorted(missing)))
        else:
            with self.changing(index) as state:
                if ill == "ecc":
                    state.ecc_errors += value
                else:
                    state.ills = {**(state.ills or {}), ill: value}

    def cure(self, index: int, by: str) -> None:
        """By one of `ills.CURES`. Each also loses the GPU's settings and restarts its counters."""
        told = self.faults()
        if by == "reset" and (index in told.missing or told.lost.get(index) == ills.OFF_THE_BUS):
            raise Failure(f"GPU {index} is off the bus, so only a reboot can bring it back")
        self.unload(index)
        with self.changing(index) as state:
            state.ills = ills.left_by(by, state.ills)
        self.sicken(index, "lost", 0)
        self.sicken(index, "missing", 0)
        if self.is_amd:
            return
        change = "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"
        self.log_kernel(f"NVRM: Xid (PCI:{bus_id(index)[:-2]}): 154, {change}")

    def reboot(self) -> None:
        """Of the GPUs and the kernel log only: the node's jobs and files stay."""
        for index in range(len(self.cards)):
            self.cure(index, "reboot")
        files.write(self.simulation.kernel_log, "", mode=0o644)
        self.reload_driver()

    def set_faults(self, *faults: Fault) -> None:
        self._save("faults.json", replace(self.faults(), faults=list(faults)))

    def timing(self, told: Faults | None = None) -> Timing:
        return (told or self.faults()).timing or self.simulation.timing or TIMINGS["recorded"]

    def set_timing(self, timing: Timing | None) -> None:
        """For every process, from its next call. None goes back to the Simulation's."""
        self._save("faults.json", replace(self.faults(), timing=timing))

    def set_persistence(self, is_on: bool) -> None:
        for index in range(len(self.cards)):
            with self.changing(index) as state:
                state.persistence = int(is_on)

    def reload_driver(self) -> None:
        """Lose every setting, restart the counters and invalidate all handles."""
        for index in range(len(self.cards)):
            self.unload(index)
        faults = self.faults()
        self._save("faults.json", replace(faults, reloads=faults.reloads + 1))
        if not self.is_amd:
            self.log_kernel("NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  580.178.04")

    def unload(self, index: int) -> None:
        for member in self.package(index):
            with self.changing(member) as state:
                fresh = physics.default_state(self.cards[member].model, state.energy_at)
                kept = {name: getattr(state, name) for name in physics.OUTLAST_UNLOAD}
                vars(state).update(vars(fresh), **kept)
                if self.is_amd:
                    state.enforced_limit_mw = None

    def attach(self) -> int:
        """Keep every GPU loaded, as a monitor does, until the descriptor is closed."""
        fd = self.open("clients")
        fcntl.flock(fd, fcntl.LOCK_SH)
        return fd

    def clients(self, index: int) -> set[int]:
        """The PIDs that have this GPU open through NVML, as `fuser /dev/nvidiaN` would list."""
        path, found = os.path.realpath(self.device_file(index)), set()
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError):  # it has ended, or is another user's
                for fd in os.listdir(f"/proc/{pid}/fd"):
                    with contextlib.suppress(FileNotFoundError):
                        if os.readlink(f"/proc/{pid}/fd/{fd}") == path:
                            found.add(int(pid))
        return found

    def log(self, name: str, *words: object) -> None:
        with open(f"{self.folder}/{name}.log", "a") as log:
            log.write(" ".join(map(str, words)) + "\n")

    def _logged(self, name: str) -> list[list[str]]:
        with contextlib.suppress(FileNotFoundError), open(f"{self.folder}/{name}.log") as log:
            return [line.split() for line in log]
        return []

    def writes(self) -> list[tuple[int, str]]:
        """Every setter call that took effect, with its GPU's NVML index."""
        return [(int(index), call) for index, call in self._logged("writes")]

    def inits(self) -> list[int]:
        """The PID of every init that connected, among the processes of the node's maker."""
        return [int(pid) for (pid,) in self._logged("inits")]

    def attaches(self) -> list[int]:
        """The NVML index of every cold attach, likewise."""
        return [int(index) for (index,) in self._logged("attaches")]
