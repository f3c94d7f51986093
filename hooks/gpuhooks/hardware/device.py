"""A GPU and its settings as plain data, for code that never touches the driver."""

from __future__ import annotations

from gpuhooks.system.data import dataclass, field

# A driver that says more is wrong.
MAX_MEMORY_MIB, MAX_POWER_W, MAX_SM_MHZ, MAX_MEM_MHZ = 2**22, 20_000, 6000, 30_000
AMDGPU_DEVICES = "/sys/bus/pci/drivers/amdgpu"  # has a folder for each, named by its address


@dataclass(frozen=True)
class MigDevice:
    uuid: str
    profile: str  # as mig-parted spells it: 1g.5gb, 1c.3g.20gb, 1g.5gb+me
    gpu_instance_id: int
    compute_instance_id: int
    memory_mib: int | None = None


@dataclass(frozen=True)
class Traits:
    """What a model's readings mean, and what it can't do although its driver agrees to it."""

    energy_covers: str = "board"  # or "module", which has the CPU too; power is the board's
    power_is_mean: bool = False  # over the last second, and not of one instant
    memory_is_shared: bool = False  # the OS keeps pages in it, which count as used
    mem_clock_is_fixed: bool = False


@dataclass(frozen=True)
class Gpu:
    """One row of `gpuhooks devices --json`. None or an empty list: the driver would not say."""

    nvml_index: int
    minor: int | None
    uuid: str
    device_id: str | None  # device then vendor: 0x233010DE
    name: str
    subsystem_id: str | None = None  # packed like device_id
    pci_bus_id: str | None = None
    memory_mib: int | None = None
    sm_clocks_mhz: list[int] = field(default_factory=list)  # ascending, at the top memory clock
    mem_clocks_mhz: list[int] = field(default_factory=list)  # ascending
    power_min_w: float | None = None
    power_max_w: float | None = None
    power_default_w: float | None = None
    mig_enabled: bool | None = None  # None: not capable of MIG
    mig_devices: list[MigDevice] = field(default_factory=list)
    simulated: bool = False
    driver_version: str | None = None
    vbios_version: str | None = None
    vendor: str = "nvidia"  # version 0.1 wrote no such key, and knew no other
    gpm: bool | None = None  # the counters that `gpu-clock=auto` needs; 0.4 wrote no such key
    # The fields of Traits.
    energy_covers: str = "board"
    power_is_mean: bool = False
    memory_is_shared: bool = False
    mem_clock_is_fixed: bool = False
    # The rest is for GPUs whose `uuid` is a key of ours. No release before 0.5 wrote these.
    device_file: str | None = None  # that Slurm hands out, if it is not /dev/nvidia<minor>
    partition: int | None = None  # its number in a socket that is split into several GPUs
    runtime_index: int | None = None  # among the GPUs that this process may open
    runtime_uuid: str | None = None  # None also if other GPUs have the same
    # The GPUs behind its power meter and cap, and those that have its clock. Each list is empty,
    # or has this GPU and others. The first carries the control. The power figures are the group's.
    power_group: list[str] = field(default_factory=list)
    clock_group: list[str] = field(default_factory=list)
    # Of mps, hold, mem_clock, compute_mode, and clock_lock: one clock is then only a ceiling.
    lacks: list[str] = field(default_factory=list)

    def group(self, setting: str) -> list[str]:
        """The GPUs that get this field of Settings together. Empty if it gets it alone."""
        return {"power": self.power_group, "clock": self.clock_group}.get(setting, [])

    def carriers(self) -> dict[str, str]:
        """For each setting whose control is on another GPU, that GPU."""
        groups = {setting: self.group(setting) for setting in ("clock", "power")}
        return {name: its[0] for name, its in groups.items() if its and its[0] != self.uuid}


def amd_key(unique_id: int, address: str, partition: int) -> str:
    """The address tells GPUs apart where IDs repeat. The ID tells nodes and spare parts apart."""
    return f"GPU-{unique_id:016x}-{address.replace(':', '-').replace('.', '-')}-{partition}"


@dataclass(frozen=True)
class Inventory:
    """The node's GPUs in NVML's order, and why any that NVML counts could not be read."""

    gpus: list[Gpu]
    unreadable: dict[int, str] = field(default_factory=dict)  # by NVML index
    vendor: str = "nvidia"

    def name_of(self, index: int) -> str:
        """In a message that also has Slurm's numbers."""
        return f"{'the driver' if self.vendor == 'amd' else 'NVML'}'s GPU {index}"


@dataclass(frozen=True)
class ClockRange:
    min_mhz: int
    max_mhz: int

    def __str__(self) -> str:
        if self.min_mhz == self.max_mhz:
            return f"{self.max_mhz} MHz"
        return f"{self.min_mhz}-{self.max_mhz} MHz"


@dataclass(frozen=True)
class Settings:
    """Values ready for one GPU's setters. None leaves a setting alone."""

    clock: ClockRange | None = None
    mem_clock: ClockRange | None = None
    power: float | None = None  # watts
    compute_mode: str | None = None  # default | exclusive

    def given(self) -> dict[str, ClockRange | float | str]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def __bool__(self) -> bool:
        return bool(self.given())

    def __str__(self) -> str:
        return ", ".join(
            f"{name} {value:g} W" if name == "power" else f"{name} {value}"
            for name, value in self.given().items()
        )


@dataclass(frozen=True)
class Timing:
    """How long a simulated driver takes. The defaults are an H100's, bar the last two times."""

    init_s: float = 0.012
    setter_s: float = 0.001
    attach_s: float = 0.0  # for a GPU that has neither a client nor persistence mode
    serial: bool = False  # those three share one lock, among all processes
    getters: bool = True  # each takes its recorded time


TIMINGS = {
    "instant": Timing(0, 0, 0, getters=False),
    "recorded": Timing(),
    # NVIDIA says only that an init without persistence mode takes seconds.
    "slow": Timing(init_s=1.5, setter_s=0.3, attach_s=1.5, serial=True),
}


@dataclass(frozen=True)
class Simulation:
    """Selects the simulator. Claims carry it, so that undoing needs no config."""

    folder: str
    node: str
    gpus: str  # such as 4xh100
    minors: list[int] | None = None
    timing: Timing | None = None  # None: the recorded times
    persistence: bool = True  # the mode that the GPUs start in

    @property
    def vendor(self) -> str:
        model = self.gpus.strip().lower().lstrip("0123456789").removeprefix("x")
        return "amd" if model.startswith("mi") else "nvidia"

    @property
    def kernel_log(self) -> str:
        return f"{self.folder}/kmsg"
