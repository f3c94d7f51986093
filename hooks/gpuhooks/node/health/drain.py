"""Drains the node while a GPU is sick, and resumes it once all are well, if that drain was ours."""

from __future__ import annotations

import contextlib
import re
import time

from gpuhooks.node.health import register
from gpuhooks.node.health.register import Ailment, Chart
from gpuhooks.node.logs import Log, crashes
from gpuhooks.node.site import Site, config_now, is_disabled
from gpuhooks.policy.config import Config
from gpuhooks.slurm import node_state
from gpuhooks.slurm.clients import TIMEOUT_S, Clients, Silent
from gpuhooks.slurm.job import DEFAULT_SLURM_CONF
from gpuhooks.system import files, spawn
from gpuhooks.system.deadline import Deadline, TimedOut, boot_time
from gpuhooks.system.errors import EXPECTED
from gpuhooks.system.layout import Layout
from gpuhooks.system.text import printable

# A diskless node forgets all at the reboot that cures it, so the reason itself tells whose it is.
# One that an admin has rewritten, or added to, is theirs.
_ENDING = "see gpuhooks health)"
_OURS = re.compile(f"gpuhooks: .*{re.escape(_ENDING)}")
_DRAINED, _IN_SERVICE = "drained", "in service"
_GIVE_UP_S = 900.0  # by then the timer has run `recover`


def causes(layout: Layout, config: Config) -> list[tuple[Chart, Ailment]]:
    """The ailments for which this node should take no job."""
    if is_disabled(layout):
        return []
    drains = config.health.drain and config.may_enforce_on(layout.node)
    chosen = config.drain_unrestored
    if_unrestored = drains if chosen is None else chosen and not config.all_off
    return [
        (chart, ailment)
        for chart in register.load(layout).sick
        for ailment in chart.sick
        if (if_unrestored if ailment.check == "unrestored" else drains)
    ]


def _reason(found: list[tuple[Chart, Ailment]]) -> str:
    # On a GPU that has failed in another way, a restore fails too.
    chart, first = min(found, key=lambda pair: (pair[1].check == "unrestored", pair[1].since))
    others = [*dict.fromkeys(other.name for other, _ in found if other is not chart)]
    more = [
        chart.uuid if chart.uuid != chart.name else None,
        others and f"also {', '.join(others)}",
    ]
    text = f"{chart.name}: {printable(first.cause, 160)}; {first.cure} ("
    return f"gpuhooks: {text}{''.join(f'{each}; ' for each in more if each)}{_ENDING}"


def _marked(layout: Layout) -> str | None:
    """The mark spares a well node its question to the controller."""
    with contextlib.suppress(OSError):
        return files.read(layout.drain, 100).decode(errors="replace")
    return None


def is_drained_by_us(layout: Layout) -> bool:
    """As far as the node remembers."""
    return _marked(layout) == _DRAINED


class Drain:
    def __init__(self, layout: Layout, site: Site, log: Log) -> None:
        self._layout, self._site, self._log = layout, site, log
        self._slurm_conf = site.slurm_conf or DEFAULT_SLURM_CONF
        self._clients = Clients(self._slurm_conf)
        self.said: list[str] = []

    def settle(self, *, may_resume: bool) -> bool:
        """Return whether that is done. Raise Failure if the controller is silent or refuses.

        `may_resume` says that every GPU has just been examined.
        """
        layout = self._layout
        with files.locked(layout.lock("drain"), Deadline(4 * TIMEOUT_S)):
            config = config_now(layout, self._site)
            if found := causes(layout, config):
                self._impose(_reason(found))
            elif may_resume and not register.load(layout).sick and self._may_be_drained(config):
                return self._lift()
        return True

    def settle_later(self, *, may_resume: bool) -> None:
        terms = self._slurm_conf, self._site.config_path or "", self._site.log
        spawn.detached("drain", self._layout, *terms, "resume" if may_resume else "drain")

    def _may_be_drained(self, config: Config) -> bool:
        if marked := _marked(self._layout):
            return marked == _DRAINED
        return config.health.drain and config.may_enforce_on(self._layout.node)

    def _impose(self, reason: str) -> None:
        state = node_state.look_up(self._clients, self._layout.node)
        if state.is_out_of_service and not _OURS.fullmatch(state.reason):
            self.said.append(f"the node is out of service already: {printable(state.reason, 200)}")
            return
        self._set_mark(_DRAINED)
        if state.reason != reason or "DRAIN" not in state.flags:
            node_state.drain(self._clients, self._layout.node, reason)
            self._log.warning("node_drained", reason=reason)
            self.said.append(f"drained the node: {reason}")

    def _lift(self) -> bool:
        state = node_state.look_up(self._clients, self._layout.node)
        if state.is_out_of_service and _OURS.fullmatch(state.reason):
            self._set_mark(_DRAINED)
            if not state.is_back(time.time() - boot_time()):
                self.said.append("the GPUs are well, and the node is resumed once slurmd is back")
                return False
            node_state.resume(self._clients, self._layout.node)
            self._log.info("node_resumed", reason=state.reason)
            self.said.append("the GPUs are well again, so the node is resumed")
        elif state.is_out_of_service and is_drained_by_us(self._layout):
            why = printable(state.reason, 200)
            self.said.append(f"the GPUs are well, but the node's drain is no longer ours: {why}")
        self._set_mark(_IN_SERVICE)
        return True

    def _set_mark(self, text: str) -> None:
        if _marked(self._layout) != text:
            with contextlib.suppress(OSError):  # with no mark, the controller is asked
                files.remove(self._layout.drain)
                files.make_folder(self._layout.lib, 0o700)
                files.write(self._layout.drain, text)


def keep_trying(layout: Layout, site: Site, *, may_resume: bool) -> None:
    """For the sampler, which can't wait, and for a hook or `recover` that could wait no longer."""
    from gpuhooks.node.logs import structured

    crashes.send_to(log := structured.logger(layout, site.log, "drain"))
    drain, give_up, pause_s = Drain(layout, site, log), Deadline(_GIVE_UP_S), 1.0
    while give_up.left():
        try:
            if drain.settle(may_resume=may_resume):
                return
        except EXPECTED as error:
            if pause_s == 1 or not may_pass(error):
                log.error("step_failed", step="drain or resume the node", error=str(error))
            if not may_pass(error):
                return
        pause_s = min(1.5 * pause_s, 60)
        Deadline(pause_s).poll(lambda: not (may_resume or register.load(layout).sick), every=1)


def may_pass(error: BaseException) -> bool:
    return isinstance(error, (Silent, TimedOut))
