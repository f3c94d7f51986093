"""The work of `gpuhooks cap`: note the order, and have each GPU follow it."""

from __future__ import annotations

import time
from collections.abc import Sequence

from gpuhooks.hardware.device import Gpu
from gpuhooks.node.control import orders
from gpuhooks.node.control.claims import Claims
from gpuhooks.node.control.orders import Caps, Ceiling, PowerRange
from gpuhooks.node.lifecycle import expiry, following, node_config
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.policy.config import Config
from gpuhooks.policy.values import quoted
from gpuhooks.system import watchdog
from gpuhooks.system.deadline import Call, Deadline, wait_for_most
from gpuhooks.system.errors import EXPECTED, InputError
from gpuhooks.system.layout import Layout

# The value and the names are checked against the GPUs that have answered by then.
_FIRST_ANSWER_S, _CHECK_LAG_S = 20.0, 0.3
_DISK_S = 10.0


def run(
    layout: Layout,
    slurm_conf: str,
    config_path: str | None,
    cap: Ceiling | None,
    names: Sequence[str],
) -> watchdog.Result:
    """None lifts the cap. With no `names`, which are indices or UUIDs, it is for the node."""

    def work(link: watchdog.Link) -> None:
        claims = Claims(layout)
        loaded = node_config.load(claims, slurm_conf, config_path)
        if loaded.problem:
            link.say(loaded.problem)
        with Worker(layout, node_config.site(claims, loaded.config), link, "cap", None) as worker:
            try:
                troubles = _Capping(worker, loaded.config, cap, names).run()
            except InputError as error:
                link.set_status(error.exit_code)
                troubles = [str(error)]
            except EXPECTED as error:
                troubles = [f"the order could not be carried out: {error}"]
            following.finish(worker, troubles)

    layout.create()
    seconds = max(watchdog.remembered_deadline(layout), watchdog.DEFAULT_DEADLINE_S)
    return watchdog.supervise(work, seconds, time.monotonic())


class _Capping:
    def __init__(
        self, worker: Worker, config: Config, cap: Ceiling | None, names: Sequence[str]
    ) -> None:
        self._worker, self._config, self._cap, self._names = worker, config, cap, names
        self._answered: list[Gpu] = []
        self._is_over = False

    def run(self) -> list[str]:
        worker, described, unreached = self._worker, {}, None
        patience = worker.deadline.within(_FIRST_ANSWER_S)
        try:
            described = following.describe_all(worker, patience)
        except EXPECTED as error:
            unreached = str(error)
        wait_for_most(described.values(), patience, _CHECK_LAG_S)
        gpus = [call.result(patience) for call in described.values() if call.succeeded()]
        self._check(gpus, are_all=not unreached and len(gpus) == len(described))
        if self._names and not self._unknown(gpus):  # then no other GPU need be waited for
            described = {gpu.nvml_index: described[gpu.nvml_index] for gpu in gpus}

        with following.editing(worker) as standing:
            standing.take_config(self._config, worker.layout.node)
            standing.followed = None  # should we be killed, the next hook goes on
            if not self._names:
                standing.caps = Caps(node=self._cap)
            for gpu in gpus:
                self._name(standing.caps, gpu)
        event, cap = "cap_set" if self._cap else "cap_lifted", self._cap
        worker.log.info(event, cap=cap and str(cap), until=cap and cap.until, gpus=self._names)
        keeping = Call(self._keep)
        lifted = following.lift_baselines(worker, self._config)
        troubles = following.reconcile_all(
            worker, self._config, described, lifted, unreached, self._take
        )
        self._is_over = True
        try:
            keeping.result(Deadline(_DISK_S), "the disk")
            if self._names:  # a GPU may have answered since
                Call(self._keep).result(Deadline(_DISK_S), "the disk")
        except EXPECTED as error:
            troubles.append(f"a reboot would undo this: {error}")
        return troubles + self._shortfalls()

    def _keep(self) -> None:
        expiry.ensure(self._worker.layout, self._worker.log, for_new_cap=True)
        orders.keep_caps(self._worker.layout)

    def _is_meant(self, gpu: Gpu) -> bool:
        return not self._names or any(_is_named(gpu, name) for name in self._names)

    def _unknown(self, gpus: Sequence[Gpu]) -> list[str]:
        return [name for name in self._names if not any(_is_named(gpu, name) for gpu in gpus)]

    def _check(self, gpus: Sequence[Gpu], are_all: bool) -> None:
        """A slip such as 80 for 80% must not send a whole cluster to its lowest limit."""
        if are_all and (unknown := self._unknown(gpus)):
            indices = ", ".join(str(gpu.nvml_index) for gpu in gpus) or "none"
            raise InputError(f"there is no GPU {quoted(unknown[0])}; the indices are {indices}")
        meant = [gpu for gpu in gpus if self._is_meant(gpu) and self._watts(gpu)]
        if meant and all(map(self._is_too_low, meant)):
            gpu = min(meant, key=lambda gpu: gpu.power_min_w or 0)
            lowest = f"{gpu.power_min_w:g} W"
            if gpu.power_min_w and gpu.power_default_w:
                lowest += f", or {-(-100 * gpu.power_min_w // gpu.power_default_w):g}%"
            raise InputError(
                f"{self._cap} is below the lowest limit of {gpu.name}, which is {lowest}; "
                "nothing is changed"
            )

    def _watts(self, gpu: Gpu) -> float | None:
        power = PowerRange(gpu.nvml_index, gpu.power_min_w, gpu.power_default_w)
        return power.watts(self._cap) if self._cap else None

    def _is_too_low(self, gpu: Gpu) -> bool:
        return 0 < (self._watts(gpu) or 0) < (gpu.power_min_w or 0)

    def _take(self, gpu: Gpu) -> None:
        """One that answers after the command has ended must not undo a later command."""
        if self._names and not self._is_over:
            with following.editing(self._worker) as standing:
                self._name(standing.caps, gpu)
        self._answered.append(gpu)

    def _name(self, caps: Caps, gpu: Gpu) -> None:
        if self._names and self._is_meant(gpu):
            for uuid in gpu.power_group or [gpu.uuid]:
                caps.set_for(uuid, self._cap)

    def _shortfalls(self) -> list[str]:
        gpus = sorted(self._answered, key=lambda gpu: gpu.nvml_index)
        found = [f"no GPU that answered is {quoted(name)}" for name in self._unknown(gpus)]
        for gpu in filter(self._is_meant, gpus if self._cap else ()):
            which = f"GPU {gpu.nvml_index} ({gpu.name})"
            if not self._watts(gpu):
                found.append(f"{which} can't be capped: it reports no power limit to go by")
            elif self._is_too_low(gpu):
                found.append(f"{which} can go no lower than {gpu.power_min_w:g} W")
        return found


def _is_named(gpu: Gpu, name: str) -> bool:
    return name.lower() in (str(gpu.nvml_index), gpu.uuid.lower())
