"""The simulated models. h100 follows a recording; the others only differ in plausible ways."""

from __future__ import annotations

import re

from gpuhooks.system.data import dataclass, replace
from gpuhooks.system.errors import InputError

MAX_GPUS = 64


@dataclass(frozen=True)
class Model:
    name: str
    device_id: int
    subsystem_id: int
    memory_mib: int
    reserved_mib: int
    sm_clocks: range
    mem_clocks: tuple[int, ...]  # descending, as NVML lists them
    power_limits_w: tuple[int, int]  # the default limit is the upper one
    idle_w: float
    context_w: float  # more, at the top clock, for having a context
    matmul_w: float  # more again, at the top clock, were there no power limit
    unsupported: tuple[str, ...]  # parts of the names of the calls that answer NOT_SUPPORTED
    gpm: bool = False
    power_is_mean: bool = False  # over the last second
    mem_clock_is_fixed: bool = False  # it accepts an application memory clock, and stays put
    cpu_w: float = 0  # on the same module, so in the energy counter and not in the board's power
    os_pages_mib: int = 0  # that the OS keeps in a GPU whose memory is a NUMA node
    nvlinks: int = 0
    nvlinks_are_wired: bool = True
    has_fabric: bool = False
    # AMD's. The limits are those of a whole package, and the other figures of a die or a socket.
    metrics: int = 0  # the revision of its gpu_metrics
    dies: int = 1
    chiplets: int = 1


_BEFORE_AMPERE = (
    "MemoryLockedClocks", "Mig", "JpgUtil", "OfaUtil", "Remapped", "Sram", "Repair", "Unrepairable",
)  # fmt: skip
MODELS = {
    "h100": Model(
        "NVIDIA H100 80GB HBM3", 0x233010DE, 0x16C110DE, 81559, 480,
        range(345, 1981, 15), (2619, 1593), (200, 700), 80.0, 57.0, 1250.0,
        unsupported=("MemoryLockedClocks", "FanSpeed"), gpm=True, power_is_mean=True,
        mem_clock_is_fixed=True, nvlinks=18, has_fabric=True,
    ),
    "gh200": Model(
        "NVIDIA GH200 480GB", 0x234210DE, 0x180910DE, 97871, 600,
        range(345, 1981, 15), (2619, 1593), (100, 900), 90.0, 57.0, 1250.0,
        unsupported=("MemoryLockedClocks", "FanSpeed"), gpm=True, power_is_mean=True,
        mem_clock_is_fixed=True, cpu_w=110.0, os_pages_mib=3000, nvlinks=18,
        nvlinks_are_wired=False,
    ),
    "a100": Model(
        "NVIDIA A100-SXM4-40GB", 0x20B010DE, 0x134F10DE, 40960, 512,
        range(210, 1411, 15), (1215, 405), (100, 400), 50.0, 25.0, 340.0,
        unsupported=("FanSpeed",), nvlinks=12,
    ),
    "a100_pcie": Model(
        "NVIDIA A100-PCIE-40GB", 0x20F110DE, 0x145F10DE, 40960, 512,
        range(210, 1411, 15), (1215, 405), (150, 250), 40.0, 25.0, 220.0,
        unsupported=("FanSpeed",), nvlinks=12, nvlinks_are_wired=False,
    ),
    "v100": Model(
        "Tesla V100-SXM2-16GB", 0x1DB110DE, 0x121210DE, 16384, 240,
        range(135, 1531, 15), (877,), (150, 300), 40.0, 20.0, 250.0,
        unsupported=(*_BEFORE_AMPERE, "FanSpeed"), nvlinks=6,
    ),
    # Stands for all small or old cards: application clocks only, and no energy counter.
    "display": Model(
        "NVIDIA DGX Display", 0x1FB010DE, 0x12DB10DE, 4096, 180,
        range(300, 1501, 15), (5001, 810), (35, 50), 8.0, 4.0, 38.0,
        unsupported=(*_BEFORE_AMPERE, "GpuLockedClocks", "TotalEnergy", "FieldValues", "Ecc"),
    ),
    "mi210": Model(
        "AMD Instinct MI210", 0x740F1002, 0x0C341002, 65520, 0,
        range(500, 1701, 5), (1600,), (0, 300), 42.0, 20.0, 230.0, (), metrics=3,
    ),
    "mi250x": Model(
        "AMD Instinct MI250X", 0x74081002, 0x0B0C1002, 65520, 0,
        range(500, 1701, 5), (1600,), (0, 560), 45.0, 20.0, 205.0, (), metrics=3, dies=2,
    ),
    "mi300a": Model(
        "AMD Instinct MI300A", 0x74A01002, 0x74A01002, 131072, 0,
        range(500, 2101, 5), (1300,), (0, 550), 70.0, 30.0, 380.0, (), cpu_w=60.0, metrics=9,
        chiplets=6,
    ),
    "mi300x": Model(
        "AMD Instinct MI300X", 0x74A11002, 0x74A11002, 196592, 0,
        range(500, 2101, 5), (1300,), (0, 750), 136.0, 40.0, 560.0, (), metrics=6, chiplets=8,
    ),
}  # fmt: skip


@dataclass(frozen=True)
class Card:
    model: Model
    mig_profiles: tuple[str, ...] = ()
    # Its place among the GPUs behind one meter, and their number.
    part: int = 0
    parts: int = 1
    mode: str = "spx"

    @property
    def partition(self) -> int:
        return self.part if self.model.dies == 1 else 0


def parse_spec(text: str) -> list[Card]:
    """Read `4xh100`, `2xmi300x:cpx` or `2xa100:1g.5gb+3g.20gb,display`, in the driver's order."""
    cards: list[Card] = []
    for part in text.lower().split(","):
        match = re.fullmatch(r"(?:([1-9][0-9]{0,3})x)?(\w+)(?::(.+))?", part.strip())
        if not match or match[2] not in MODELS:
            raise InputError(
                f"can't simulate {part.strip()!r}: write COUNTxMODEL, such as 4xh100, "
                f"where MODEL is one of {', '.join(MODELS)}"
            )
        model = MODELS[match[2]]
        if cards and bool(model.metrics) != bool(cards[0].model.metrics):
            raise InputError(f"can't simulate {text.strip()!r}: a node has one vendor's GPUs")
        if model.metrics:
            cards += _instincts(part.strip(), model, int(match[1] or model.dies), match[3])
            continue
        profiles = tuple(re.split(r"\+(?=\d)", match[3])) if match[3] else ()
        if profiles and "Mig" in model.unsupported:
            raise InputError(f"can't simulate {part.strip()!r}: {match[2]} has no MIG")
        if len(profiles) > 7 or not all(re.match(r"(\dc\.)?\dg\.\d+gb", p) for p in profiles):
            raise InputError(f"can't simulate {part.strip()!r}: give up to 7 slices like 1g.5gb")
        cards += [Card(model, profiles)] * int(match[1] or 1)
    if len(cards) > MAX_GPUS:
        raise InputError(f"can't simulate more than {MAX_GPUS} GPUs")
    return cards


def _instincts(text: str, model: Model, count: int, mode: str | None) -> list[Card]:
    """`count` is of dies, as Slurm counts them, or else of sockets."""
    modes = {"spx": 1, "dpx": 2, "tpx": 3, "qpx": 4, "cpx": model.chiplets}
    modes = {name: n for name, n in modes.items() if model.chiplets % n == 0 < model.chiplets - 1}
    if mode and mode not in modes:
        its = f"its partition modes are {', '.join(modes)}" if modes else "it has no partitions"
        raise InputError(f"can't simulate {text!r}: {its}")
    if count % model.dies:
        raise InputError(f"can't simulate {text!r}: a module has two GPUs, so give an even count")
    if model.dies > 1:
        return [Card(model, (), n % model.dies, model.dies) for n in range(count)]
    parts = modes[mode] if mode else 1
    model = replace(
        model,
        memory_mib=model.memory_mib // parts,
        idle_w=model.idle_w / parts,
        context_w=model.context_w / parts,
        matmul_w=model.matmul_w / parts,
        cpu_w=model.cpu_w / parts,
    )
    return [Card(model, (), n, parts, mode or "spx") for n in range(parts)] * count
