"""What nvidia-smi and NVML say of the GPU. Nothing here goes through gpuhooks."""

import contextlib
import datetime
import subprocess
import threading
import time

import pynvml

_SETTINGS = (
    "persistence_mode", "compute_mode", "power.limit", "clocks.applications.graphics",
    "clocks.applications.memory", "accounting.mode", "ecc.mode.pending", "mig.mode.pending",
)  # fmt: skip
_CSV = "--format=csv,noheader,nounits"


class Unusable(Exception):
    """There is no GPU here that the checks may use."""


def smi(*options):
    done = subprocess.run(
        ["nvidia-smi", *options, _CSV], capture_output=True, text=True, timeout=60, check=True
    )
    return [line.split(", ") for line in done.stdout.splitlines()]


class Gpu:
    def __init__(self, choice):
        """`choice` is its number in nvidia-smi, or its UUID."""
        try:
            pynvml.nvmlInit()
            listed = smi("--query-gpu=index,uuid,name,driver_version,mig.mode.current")
        except (pynvml.NVMLError, OSError) as error:
            raise Unusable(f"there is no usable NVIDIA driver here ({error})") from None
        except subprocess.SubprocessError as error:
            raise Unusable(f"nvidia-smi shows no GPU ({error.stdout or error})") from None
        if not (chosen := [row for row in listed if choice in row[:2]]):
            numbers = ", ".join(row[0] for row in listed) or "none"
            raise Unusable(f"there is no GPU {choice}: nvidia-smi shows {numbers}")
        self.index, self.uuid, self.name, self.driver, mig = chosen[0]
        if mig == "Enabled":
            raise Unusable(f"GPU {choice} is in MIG mode: choose a whole GPU with --gpu")
        self.node_has_mig = any(row[-1] == "Enabled" for row in listed)
        self.is_exclusive = self.query("compute_mode") != "Default"
        self.total_mib = int(self.query("memory.total"))
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(self.uuid)
        self.minor = pynvml.nvmlDeviceGetMinorNumber(self._handle)
        self.has_counter, self.has_gpm = False, False
        with contextlib.suppress(pynvml.NVMLError):
            self.has_counter = self._joules() > 0
        with contextlib.suppress(pynvml.NVMLError):
            self.has_gpm = bool(pynvml.nvmlGpmQueryDeviceSupport(self._handle).isSupportedDevice)

    def query(self, field):
        return smi("-i", self.uuid, f"--query-gpu={field}")[0][0]

    def settings(self):
        """Those that can be read. The driver does not tell of a locked clock."""
        return dict(zip(_SETTINGS, *smi("-i", self.uuid, f"--query-gpu={','.join(_SETTINGS)}")))

    def changed_since(self, before):
        return [name for name, value in self.settings().items() if value != before[name]]

    def power_field(self):
        """Where a GPU has both, `power.draw` is a mean over a second."""
        with contextlib.suppress(subprocess.CalledProcessError, ValueError):
            float(self.query("power.draw.instant"))
            return "power.draw.instant"
        return "power.draw"

    def processes(self):
        """MiB by PID."""
        rows = smi("-i", self.uuid, "--query-compute-apps=pid,used_memory")
        return {int(pid): int(mib) if mib.isdecimal() else None for pid, mib in rows}

    def why_busy(self):
        """In a container, the memory may be all that shows of another's process."""
        if pids := self.processes():
            return f"GPU {self.index} is in use by PID {', '.join(map(str, pids))}"
        if (mib := int(self.query("memory.used"))) >= 256:
            return f"GPU {self.index} has {mib} MiB in use"
        return None

    @contextlib.contextmanager
    def logging(self, path, *options):
        """Keep nvidia-smi running, with its output in a file."""
        command = ["nvidia-smi", *options, "-i", self.uuid]
        with open(path, "w") as file, subprocess.Popen(command, stdout=file) as process:
            try:
                yield process
            finally:
                process.terminate()

    def polling(self, path, query, every_ms):
        return self.logging(path, query, _CSV, "-lms", str(every_ms))

    @contextlib.contextmanager
    def counting(self):
        """Give a list, which fills with times and the joules of the driver's counter."""
        readings, over = [], threading.Event()

        def read():
            while self.has_counter and not over.is_set():
                readings.append((time.time(), self._joules()))
                over.wait(0.05)

        (thread := threading.Thread(target=read)).start()
        try:
            yield readings
        finally:
            over.set()
            thread.join()

    def _joules(self):
        return pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle) / 1000


def joules_during(report, readings):
    def at(when):
        return min(readings, key=lambda reading: abs(reading[0] - when))[1]

    return at(report["started_at"] + report["duration_s"]) - at(report["started_at"])


def _whole_lines(path):
    return path.read_text().split("\n")[:-1]


def polled(path):
    return [line.split(", ") for line in _whole_lines(path)]


def unix_time(stamp):
    return datetime.datetime.strptime(stamp, "%Y/%m/%d %H:%M:%S.%f").timestamp()


def dmon_rows(path):
    """From `dmon -o DT`. A row's time is the middle of its second."""
    lines = _whole_lines(path)
    names = next((line[1:].split() for line in lines if line.startswith("#Date")), [])
    rows = []
    for cells in (line.split() for line in lines if not line.startswith("#")):
        if len(cells) == len(names):
            when = datetime.datetime.strptime(cells[0] + cells[1], "%Y%m%d%H:%M:%S")
            figures = {name: int(cell) for name, cell in zip(names, cells) if cell.isdecimal()}
            rows.append({**figures, "time": when.timestamp() + 0.5})
    return rows
