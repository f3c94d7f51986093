"""What a reader should know: waste, settings that did not hold, and holes in the data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpuhooks.analysis.parts import Report
from gpuhooks.records.energy import counter_restarted
from gpuhooks.records.summary import RUNNING, GpuRecord, Summary
from gpuhooks.records.totals import GpuTotals, Stat, Totals, gap_limit_s

Finding = tuple[str, str]  # kind, message

_MIN_SAMPLES = 3
_HOLDING_MIB = 256
_NOTABLE_PART = 0.1  # of a GPU's samples
_ENERGY_TOLERANCE = 0.15
_ENERGY_CHECK_S = 30  # in less, the power reading's one-second lag is too large a part


def findings(nodes: Sequence[Summary]) -> list[Report]:
    """A finding that holds for several GPUs or nodes is given once, and names them."""
    places: dict[Finding, list[str]] = {}
    for node in nodes:
        totals = node.totals or Totals(node.format)
        for finding in _of_node(node, totals):
            places.setdefault(finding, []).append(node.node)
        for gpu in node.gpus:
            seen = totals.gpus.get(gpu.uuid, GpuTotals())
            found = [*_of_use(seen), *_of_settings(gpu, seen), *_of_data(node, gpu, seen)]
            for finding in found:
                places.setdefault(finding, []).append(f"{node.node}:{gpu.nvml_index}")
    return [
        {"kind": kind, "message": f"{_list(where)}: {text}"}
        for (kind, text), where in places.items()
    ]


def _list(places: list[str]) -> str:
    places = list(dict.fromkeys(places))
    return ", ".join(places[:4]) + (f" and {len(places) - 4} more" if places[4:] else "")


def _of_node(node: Summary, totals: Totals) -> Iterator[Finding]:
    yield from ((note.kind, note.message) for note in node.notes)
    if totals.sampler_restarts:
        yield "gap", "the sampler died and was restarted"
    if totals.rows_lost:
        yield "gap", f"{totals.rows_lost} rows could not be written"
    if totals.thinned:
        yield "gap", "rows were thinned to stay within the size limit; totals count them all"
    if totals.process_limit_reached:
        yield "gap", "there were more processes than are tracked; the least active are left out"
    if totals.attribution is None and any(gpu.foreign_samples for gpu in totals.gpus.values()):
        yield "gap", "neither a cgroup nor a slurmstepd of the job was found, so no process is its"


def _of_use(seen: GpuTotals) -> Iterator[Finding]:
    util, memory, sm_active = (
        seen.stats.get(column, Stat())
        for column in ("util_pct", "memory_used_mib", "sm_active_pct")
    )
    if seen.samples >= _MIN_SAMPLES and util.mean is not None:
        if util.mean < 1 and (memory.peak or 0) >= _HOLDING_MIB:
            yield "holding", "memory was held, but next to no work was done"
        elif util.peak == 0:
            yield "idle", "allocated, but no work was seen"
        elif util.mean >= 50 and sm_active.mean is not None and sm_active.mean < util.mean / 10:
            yield "shallow", "looks busy, but its SMs were nearly empty"
    for cause, samples in seen.throttled.items():
        if samples >= _NOTABLE_PART * seen.samples:
            yield "throttled", f"slowed by {cause} in {_percent(samples, seen)} of the samples"
    if seen.foreign_samples > 1:
        yield "foreign", "a process outside the job used it, and is counted in its figures"


def _percent(samples: int, seen: GpuTotals) -> str:
    return f"about {max(1, round(10 * samples / max(1, seen.samples))) * 10} %"


def _of_settings(gpu: GpuRecord, seen: GpuTotals) -> Iterator[Finding]:
    for name, setting in gpu.settings.items():
        # The first reading of a clock can be from before it had settled.
        if seen.drifted.get(name, 0) > (name != "power"):
            yield "drift", f"{name} {setting.requested} did not hold"
        if setting.restore == "failed":
            yield "fault", f"{name} could not be put back: {setting.error}"


def _of_data(node: Summary, gpu: GpuRecord, seen: GpuTotals) -> Iterator[Finding]:
    yield from (("fault", error) for error in seen.errors)
    tail_s = (node.duration_s or 0) - seen.last_s
    missing_s = seen.gap_s + (tail_s if tail_s > gap_limit_s(node.interval_s) else 0)
    if gpu.captured and missing_s:
        yield "gap", f"no samples for {missing_s:.0f} s"
    elif gpu.captured and not seen.samples and node.state != RUNNING and not node.refusals:
        yield "gap", "no samples"
    if seen.unseen_pids:
        yield "gap", "the driver lists processes that can't be seen from here, as in a container"
    energy = gpu.energy
    if counter_restarted(gpu, seen):
        yield "fault", "the energy counter went backwards, as it does when the driver reloads"
    elif energy and energy.counter_j is not None and energy.integrated_j:
        off = abs(energy.counter_j / energy.integrated_j - 1)
        trusted = seen.last_s >= _ENERGY_CHECK_S and not missing_s and node.interval_s <= 1
        if energy.method != "counter" or (trusted and off > _ENERGY_TOLERANCE):
            yield "fault", f"the energy counter and the power samples differ by {off:.0%}"
