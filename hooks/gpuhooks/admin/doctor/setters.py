"""Proves each setter and its undo on one idle GPU, through a claim like any job's."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace

from gpuhooks.admin.doctor.result import FAIL, OK, WARN, Result
from gpuhooks.hardware.backend import Backend, Device
from gpuhooks.hardware.device import ClockRange, Gpu, Settings
from gpuhooks.hardware.errors import NotFound, NotSupported, Rejected
from gpuhooks.hardware.vendors import open_backend
from gpuhooks.node.control.claims import Claim, ClaimedGpu, Claims, claim_id
from gpuhooks.node.control.reconcile import Outcome, reconcile
from gpuhooks.node.logs import structured
from gpuhooks.node.site import Site, site_for
from gpuhooks.policy.config import Config
from gpuhooks.slurm.job import Job
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import read_stat

_SETTLE_S = 1.0


def prove(layout: Layout, config: Config, name: str, ask: Callable[[str], None]) -> list[Result]:
    site = site_for(config, layout)
    driver = open_backend(site.simulation)
    gpus = driver.inventory(Deadline(site.deadline_s)).gpus
    gpu = next((gpu for gpu in gpus if name in (str(gpu.nvml_index), gpu.uuid)), None)
    if gpu is None:
        raise InputError(f"there is no GPU {name!r}; `gpuhooks devices` lists them")
    gpu = next((each for each in gpus if [each.uuid] == gpu.power_group[:1]), gpu)  # has the cap
    trial = _Trial(layout, site, driver, gpu)
    trial.need_idle()
    kind = "simulated GPU" if gpu.simulated else "GPU"
    label = f"{kind} {gpu.nvml_index} ({gpu.name}, {gpu.uuid})"
    if "clock_lock" in gpu.lacks:
        others = ", with the GPUs that share them" if gpu.power_group else ""
        ask(f"Change the clock and power limit of {label}{others}, and put them back?")
    else:
        ask(
            f"A clock lock that was set by hand can't be read, and would be lost.\n"
            f"Change the clocks, power limit and compute mode of {label}, and put them back?"
        )
    trial.need_idle()  # the answer may have taken a while
    trials = _trials(gpu, driver.device(gpu.uuid))
    skipped, orders = [], Claims(layout).orders()
    if gpu.power_min_w and ("power" not in trials or (orders and orders.ceiling_w(gpu.uuid))):
        trials.pop("power", None)
        message = "it is not tried, since a ceiling or a limit set by hand holds the GPU down"
        skipped.append(Result(WARN, "power", message, "try it when that is lifted"))
    return [*(trial.prove(setting, settings) for setting, settings in trials.items()), *skipped]


def _trials(gpu: Gpu, device: Device) -> dict[str, Settings]:
    """Each value is a gentle one, and not the present one, which would prove nothing."""
    trials, (mem_now, sm_now) = {}, device.clocks()
    if clocks := [mhz for mhz in gpu.sm_clocks_mhz if mhz != sm_now]:
        mhz = clocks[len(clocks) // 2]
        lowest = gpu.sm_clocks_mhz[0] if "clock_lock" in gpu.lacks else mhz
        trials["clock"] = Settings(clock=ClockRange(lowest, mhz))
    clocks = [mhz for mhz in gpu.mem_clocks_mhz if mhz != mem_now]
    if clocks and not gpu.mem_clock_is_fixed:
        trials["mem_clock"] = Settings(mem_clock=ClockRange(clocks[0], clocks[0]))
    # AMD's driver takes any limit, even one that no GPU can work under.
    watts = (gpu.power_default_w or 0) // 2 if gpu.vendor == "amd" else gpu.power_min_w
    if watts and watts < device.power_limit_w():  # we raise nobody's limit
        trials["power"] = Settings(power=watts)
    if "compute_mode" in gpu.lacks:
        return trials
    mode = "default" if device.compute_mode() == "exclusive" else "exclusive"
    return {**trials, "compute_mode": Settings(compute_mode=mode)}


class _Trial:
    def __init__(self, layout: Layout, site: Site, driver: Backend, gpu: Gpu) -> None:
        self._claims, self._driver, self._uuid = Claims(layout), driver, gpu.uuid
        self._device, self._group = driver.device(gpu.uuid), gpu.power_group or [gpu.uuid]
        pid = os.getpid()
        job = Job(f"run-0-{pid}", layout.node, os.getuid(), os.getgid(), "doctor", runner_pid=pid)
        self._claim = Claim(Claim.FORMAT, claim_id(job.id, read_stat(pid).start_ticks), job, site)
        self._log = structured.logger(layout, site.log, "doctor").bind(job=job.id)

    def need_idle(self) -> None:
        which = "a GPU under that power limit" if self._group[1:] else "that GPU"
        for uuid in self._group:
            users = self._driver.device(uuid).processes(computing=True)
            if users is None:
                raise Failure("the driver can't list that GPU's processes, so it may be in use")
            if users or self._claims.on(uuid):
                raise Failure(f"{which} is in use; drain the node, or choose an idle one")

    def prove(self, setting: str, settings: Settings) -> Result:
        before = self._readable()
        try:
            self._hold(settings)
            outcome = self._reconcile()
            witnessed = self._clock_is(settings, shown=True)
        finally:
            with self._claims.lock():
                self._claims.end(self._claim.id)
            undone = self._reconcile()
            self._claims.forget(self._claim.id)
        if outcome.holder != self._claim.id or any(map(self._claims.on, self._group)):
            raise Failure("a job has taken that GPU; drain the node first")
        if undone.stuck or self._readable() != before:
            why = "; ".join(undone.stuck.values()) or "it reads otherwise than before"
            return Result(FAIL, setting, f"it was not put back: {why}", "run `gpuhooks recover`")
        fix = f"leave {setting} out of `allow` for this model"
        if setting in outcome.failed:
            level = WARN if isinstance(outcome.failed[setting], NotSupported) else FAIL
            return Result(level, setting, str(outcome.failed[setting]), fix)
        control = outcome.applied[setting][1]
        if not witnessed:
            message = f"{control} accepted {settings}, but the idle GPU does not show it"
            return Result(FAIL, setting, message, f"check it under load; if it is so there, {fix}")
        if not self._clock_is(settings, shown=False):
            message = f"{control} accepted the reset, but the GPU still shows {settings}"
            return Result(FAIL, setting, message, f"reset its clocks with nvidia-smi, and {fix}")
        return Result(OK, setting, f"set {settings} by {control}, and put it back")

    def _hold(self, settings: Settings) -> None:
        self._claims.begin(self._claim.id)
        with self._claims.lock():
            if any(map(self._claims.on, self._group)):
                raise Failure("a job has taken that GPU; drain the node first")
            self._claims.save(replace(self._claim, gpus=[ClaimedGpu(self._uuid, settings)]))

    def _reconcile(self) -> Outcome:
        deadline = Deadline(self._claim.site.deadline_s)
        call = Call(lambda: reconcile(self._claims, self._driver, self._uuid, self._log, deadline))
        return call.result(deadline)

    def _clock_is(self, settings: Settings, shown: bool) -> bool:
        """A lock can't be read back, so watch the clock come to it, or leave it. A range can."""
        wanted, which = (settings.clock, 1) if settings.clock else (settings.mem_clock, 0)
        if wanted is None or wanted.min_mhz < wanted.max_mhz:
            return True
        return Deadline(_SETTLE_S).poll(
            lambda: (self._device.clocks()[which] == wanted.max_mhz) == shown, every=0.05
        )

    def _readable(self) -> dict[str, object]:
        values: dict[str, object] = {}
        for name, control in self._device.controls().items():
            if control.read:
                with contextlib.suppress(Rejected, NotFound):  # this GPU has no such control
                    values[name] = control.read()
        return values
