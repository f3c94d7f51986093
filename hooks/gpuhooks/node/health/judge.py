"""From a GPU's readings to its ailments. A reading that is unknown neither makes nor lifts one."""

from __future__ import annotations

from gpuhooks.hardware import vitals
from gpuhooks.hardware.vitals import Vitals
from gpuhooks.node.health.register import Ailment, Chart
from gpuhooks.node.health.seen import Count, Seen
from gpuhooks.policy.health import IGNORE, Health
from gpuhooks.records import gpu_totals

RESET, REBOOT, REPLACE = "reset the GPU", "reboot the node", "replace the GPU"
WHEN_FREE, RESEAT = "reset the GPU when it is free", "reseat the GPU"
SERVICE = "have the node serviced"
# The counts of RAS can outlast a reset, which is then not noticed.
_RAS_CURE = "see `amd-smi metric --ecc`; reboot, or reset the GPU and run gpuhooks recover"
CURES = {vitals.RESET: RESET, vitals.REBOOT: REBOOT}
TOGETHER_S = 60.0  # errors this close are taken for one incident

# The limits are DCGM's, but for the corrected errors, which is GCM's.
_REMAPPED_ROWS, _RETIRED_PAGES, _DOUBLE_BIT_PAGES, _CORRECTED = 512, 63, 16, 50_000_000
_RATE_S, _CRC_A_SECOND, _REPLAYS_A_MINUTE = 60.0, 100, 31
_FABRIC_START_S = 600.0
_OF_ECC = ("ecc", "ecc_contained")


def is_incident(ailment: Ailment) -> bool:
    """Whether it is something that happened, which no later reading shows and a reset cures."""
    return ailment.check.startswith(("xid_", "old_xid")) or ailment.check in _OF_ECC


class Judge:
    """It changes the chart and `seen` that it is given, and nothing else."""

    def __init__(
        self, policy: Health, chart: Chart, seen: Seen, job_id: str | None, *, by_ras: bool = False
    ) -> None:
        self._policy, self._chart, self._seen, self._job_id = policy, chart, seen, job_id
        self._ecc_cure = _RAS_CURE if by_ras else RESET

    def note(self, check: str, is_so: bool | None, cause: str, cure: str, mark: int = 0) -> None:
        level = self._policy.level(check)
        if is_so is False or level == IGNORE:
            self._chart.lift(check)
        elif is_so:
            self._chart.add(Ailment(check, level, cause, cure, mark, self._job_id))

    def take(self, now: Vitals) -> None:
        if now.at_s < self._seen.at_s:  # another process has had a later reading
            return
        if now.lost:
            cause = gpu_totals.LOST if now.lost == vitals.REBOOT else gpu_totals.NEEDS_RESET
            self.note("lost", True, cause, CURES[now.lost])
            self._seen.wants_reset = True
        elif now.answers:
            self._notice_reset(now)
            self._chart.lift("lost", "missing")
            for part in (self._recovery, self._ecc, self._memory, self._links, self._fabric):
                part(now)
            self._board(now)

    def was_reset(self, at_s: float) -> None:
        """That cures what had happened until then."""
        chart, seen = self._chart, self._seen
        chart.ailments = [a for a in chart.ailments if not is_incident(a) or a.since_boot_s > at_s]
        seen.xids_s = {xid: when for xid, when in seen.xids_s.items() if when > at_s}
        seen.links_up, seen.wants_reset = 0, False  # the links take a while to come up again
        seen.counts.clear()
        chart.lift("nvlink_errors", "pcie_replays")  # their rates are measured afresh

    def _notice_reset(self, now: Vitals) -> None:
        """No call tells of one, but it restarts the counters and ends the driver's complaint."""
        seen, moments = self._seen, []
        energy, errors = seen.counts.get("energy_mj"), now.ecc_uncorrected
        if errors is not None and errors < (seen.ecc_uncorrected or 0):
            moments.append(seen.at_s)
            seen.ecc_uncorrected = 0
            self._chart.lift("ecc")  # which that very reading may have found
        is_back = self._chart.get("lost") or self._chart.get("missing")
        if is_back or (seen.wants_reset and now.recovery == vitals.NOTHING):
            moments.append(now.at_s)
        if energy and now.energy_mj is not None and now.energy_mj < energy.value:
            moments.append(energy.at_s)
            if now.power_w:  # which places it among the Xids that came since that reading
                moments.append(now.at_s - now.energy_mj / 1000 / now.power_w)
        if moments:
            self.was_reset(max(moments))
        if now.energy_mj is not None:
            seen.counts["energy_mj"] = Count(now.energy_mj, now.at_s)

    def _recovery(self, now: Vitals) -> None:
        if (action := now.recovery) is None:
            return
        self._seen.wants_reset = action in CURES
        cause, cure = f"the driver asks for a {action}", CURES.get(action, RESET)
        self.note("recovery_action", action in CURES, cause, cure, int(cure == REBOOT))
        cause = "the driver asks that traffic with other GPUs stops"
        self.note("peer_traffic", action == vitals.PEERS, cause, "let its jobs end")

    def _ecc(self, now: Vitals) -> None:
        seen, count = self._seen, now.ecc_uncorrected
        for check in _OF_ECC:
            if old := self._chart.get(check):  # the site may have changed its level
                self.note(check, True, old.cause, old.cure)
        if count is not None:
            before, seen.ecc_uncorrected = seen.ecc_uncorrected, count
            if before is not None and count > before:
                # A contained error explains those at the next reading, and any soon after.
                contained_s = -TOGETHER_S if seen.contained_s is None else seen.contained_s
                if contained_s > min(seen.at_s, now.at_s - TOGETHER_S):
                    self.note("ecc_contained", True, "a contained ECC error", WHEN_FREE)
                else:
                    self.note("ecc", True, gpu_totals.NEW_ECC_ERRORS, self._ecc_cure)
        cause = f"over {_CORRECTED:,} corrected ECC errors"
        self.note("ecc_corrected", _reaches(now.ecc_corrected, _CORRECTED + 1), cause, "watch it")

    def _memory(self, now: Vitals) -> None:
        rows = now.remapped_rows or 0
        self.note("remap_failed", now.remap_failed, "a row remap failed", REPLACE, rows)
        self.note("remap_pending", now.remap_pending, "a row remap is pending", WHEN_FREE, rows)
        is_worn = _reaches(now.remapped_rows, _REMAPPED_ROWS)
        self.note("remap_count", is_worn, f"{rows} rows are remapped", REPLACE, rows)
        single, double = now.retired_single_bit, now.retired_double_bit
        if single is not None and double is not None:
            pages = single + double
            cause = f"{pages} memory pages are retired"
            self.note("retired_pages", pages >= _RETIRED_PAGES, cause, REPLACE, pages)
            cause = f"{double} pages are retired for double-bit errors"
            self.note("retired_double_bit", double >= _DOUBLE_BIT_PAGES, cause, REPLACE, double)
            cause = "a page is waiting to be retired"
            self.note("retirement_pending", now.retirement_pending, cause, WHEN_FREE, pages)
        self.note("sram_threshold", now.sram_worn, "its SRAM has had too many errors", REPLACE)
        cause = "its memory can't be repaired"
        self.note("unrepairable_memory", now.unrepairable_memory, cause, REPLACE)
        self.note("repair_pending", now.repair_pending, "a repair is pending", WHEN_FREE)

    def _links(self, now: Vitals) -> None:
        """Only a link that has been up is known to be wired to anything."""
        seen, chart, links, up = self._seen, self._chart, now.links, now.links_up
        if links is None or up is None or now.fabric in (vitals.STARTING, vitals.NOT_STARTED):
            return
        known = [a for a in (*chart.ailments, *chart.cleared) if a.check == "nvlink_down"]
        # Its mark holds how many were up before, and so outlasts a reset that does not help.
        before = max([seen.links_up, up, *(ailment.mark // 100 for ailment in known)])
        seen.links_up = before = min(before, links)
        cause = f"{before - up} of its {before} NVLinks went down"
        cure = "reset the GPU, or have it serviced"
        self.note("nvlink_down", up < before, cause, cure, 100 * before + up)
        never_up = 0 < up == before < links and not now.links_are_optional
        self.note("nvlink_inactive", never_up, f"only {up} of {links} NVLinks are up", cure, up)

    def _fabric(self, now: Vitals) -> None:
        seen, state, cure = self._seen, now.fabric, "restart Fabric Manager"
        if state is None:
            return
        starting_s = (seen.fabric_starting_s or now.at_s) if state == vitals.STARTING else None
        seen.fabric_starting_s = starting_s
        cause = "the NVLink fabric has " + ("failed" if state == vitals.FAILED else "not started")
        self.note("fabric", state in (vitals.FAILED, vitals.NOT_STARTED), cause, cure)
        is_stuck = starting_s is not None and now.at_s - starting_s > _FABRIC_START_S
        cause = "the NVLink fabric is " + ("still starting" if is_stuck else "impaired")
        self.note("fabric_limited", is_stuck or state == vitals.LIMITED, cause, cure)

    def _board(self, now: Vitals) -> None:
        if (lanes := now.pcie_lanes) and (most := now.pcie_max_lanes):
            cause = f"its PCIe link has {lanes} of {most} lanes"
            self.note("pcie_width", lanes < most, cause, RESEAT, lanes)
        if now.slowdown is not None:
            self.note("slowdown", bool(now.slowdown), f"{now.slowdown} slows it down", SERVICE)
        if (rate := self._rate(now, "pcie_replays")) is not None:
            cause = "its PCIe link repeats many packets"
            self.note("pcie_replays", 60 * rate > _REPLAYS_A_MINUTE, cause, RESEAT)
        errors, crc = self._rate(now, "link_errors"), self._rate(now, "link_crc_errors")
        if errors is not None or crc is not None:
            is_so = bool(errors) or (crc or 0) >= _CRC_A_SECOND
            self.note("nvlink_errors", is_so, "its NVLinks have new errors", SERVICE)

    def _rate(self, now: Vitals, name: str) -> float | None:
        """Each second, over at least a minute."""
        count, last = getattr(now, name), self._seen.counts.get(name)
        if count is None or (last and now.at_s - last.at_s < _RATE_S):
            return None
        self._seen.counts[name] = Count(count, now.at_s)
        return max(0, count - last.value) / (now.at_s - last.at_s) if last else None


def _reaches(count: int | None, limit: int) -> bool | None:
    return None if count is None else count >= limit
