"""Turns a plan into a claim, and the first draft of its record."""

from __future__ import annotations

from gpuhooks.hardware.device import Gpu, Settings
from gpuhooks.node.control.claims import Claim, ClaimedGpu
from gpuhooks.node.lifecycle.closing import new_summary, unidentified_gpu
from gpuhooks.node.lifecycle.hook import Hook
from gpuhooks.node.lifecycle.planning import Assessment
from gpuhooks.node.site import Site
from gpuhooks.policy.baseline import baseline_for
from gpuhooks.policy.config import Config
from gpuhooks.policy.plan import GpuPlan, Plan
from gpuhooks.policy.values import AUTO
from gpuhooks.records import store
from gpuhooks.records.summary import GOVERNOR, Applied, GpuRecord, Note, Setting, Summary
from gpuhooks.slurm.mapping import Slot
from gpuhooks.system.data import replace


def claim_and_draft(
    hook: Hook, site: Site, found: Assessment, config: Config
) -> tuple[Claim, Summary | None]:
    """There is no draft if the job is to leave no record."""
    job, plan = hook.job, found.plan
    claim = Claim(Claim.FORMAT, hook.claim_id, replace(job, comment="", options={}), site)
    claim.run_in_job, claim.policing = found.in_job, plan.policing
    claim.governing = plan.governing
    summary = new_summary(hook, site)
    summary.interval_s = plan.interval_s
    summary.config_path, summary.config_sha256 = config.path, config.sha256
    summary.notices, summary.refusals = list(plan.notices), list(plan.refusals)
    kind, doubts = "gap" if found.is_late else "fault", found.allocation.doubts
    summary.notes = [Note(hook.started_at, kind, doubt) for doubt in doubts]

    for gpu_plan in plan.gpus:
        gpu_plan = plan.with_mps(gpu_plan)
        slots = [s for s in found.allocation.slots if s.gpu and s.gpu.uuid == gpu_plan.uuid]
        claim.gpus.append(claimed := _claimed(hook, config, plan, gpu_plan, slots))
        if slots[0].gpu and (gpu_plan.captured or gpu_plan.settings) and not config.all_off:
            summary.gpus.append(_record(gpu_plan, slots[0].gpu, slots))
            summary.gpus[-1].shareable = claimed.shareable and not job.gres_mps
            claimed.recorded = True
            if (terms := plan.governing) and claim.governs(claimed.uuid):
                setting = summary.gpus[-1].settings["clock"]
                setting.applied = Applied(terms.clocks_mhz[0], terms.top_mhz, mode=AUTO)
                setting.method, setting.restore = GOVERNOR, "pending"
    claim.neighbours = _neighbours(claim, found.allocation.seen, config)
    summary.gpus += [unidentified_gpu(at, " ".join(doubts)) for at in found.allocation.unidentified]
    if config.all_off or not (summary.gpus or summary.notes or summary.refusals):
        return claim, None
    claim.record = store.folder_for(site.spool, summary)
    return claim, summary


def _neighbours(claim: Claim, seen: list[Gpu], config: Config) -> list[ClaimedGpu]:
    """Each gets the baseline that `recover` would give it, whatever this job's rule."""
    carriers = {uuid for gpu in claim.gpus if not gpu.passive for uuid in gpu.carriers.values()}
    found = {uuid: ClaimedGpu(uuid) for uuid in sorted(carriers) if not claim.gpu(uuid)}
    for gpu in seen:
        if gpu.uuid in found and not claim.job.runner_pid:
            found[gpu.uuid].baseline = baseline_for(config, gpu, claim.job.node)
    return list(found.values())


def _claimed(
    hook: Hook, config: Config, whole: Plan, plan: GpuPlan, slots: list[Slot]
) -> ClaimedGpu:
    baseline: Settings | None = plan.baseline
    # A job that is only observed leaves alone the baseline that is enforced for jobs in general.
    if plan.mode == "observe" and (gpu := slots[0].gpu):
        baseline = baseline if baseline_for(config, gpu, hook.job.node) is None else None
    watches = hook.job.runner_pid is not None and not (plan.settings or whole.governing)
    return ClaimedGpu(
        uuid=plan.uuid,
        settings=plan.settings,
        baseline=None if watches else baseline,
        shareable=any(slot.shareable for slot in slots),
        passive=(watches and not whole.mps) or bool(whole.refusals),
        mig=any(slot.mig for slot in slots),
        nvml_index=slots[0].gpu.nvml_index if slots[0].gpu else None,
        gpu_instance_ids=sorted({slot.mig.gpu_instance_id for slot in slots if slot.mig}),
        carriers=slots[0].gpu.carriers() if slots[0].gpu else {},
    )


def _record(plan: GpuPlan, gpu: Gpu, slots: list[Slot]) -> GpuRecord:
    slices = [slot.mig for slot in slots if slot.mig]
    record = GpuRecord(
        uuid=gpu.uuid,
        name=gpu.name,
        nvml_index=gpu.nvml_index,
        minor=gpu.minor,
        slurm_positions=[slot.position for slot in slots],
        mig_uuids=[mig.uuid for mig in slices],
        memory_total_mib=gpu.memory_mib,
        power_default_w=gpu.power_default_w,
        energy_covers=gpu.energy_covers,
        captured=plan.captured,
        withheld=plan.withheld,
        driver_version=gpu.driver_version,
        vbios_version=gpu.vbios_version,
        mode=plan.mode,
        rule=plan.rule,
        baseline=str(plan.baseline) or None,
        vendor=gpu.vendor,
        power_group=gpu.power_group,
        profiles=plan.profiles,
        sm_clock_max_mhz=gpu.sm_clocks_mhz[-1] if gpu.sm_clocks_mhz else None,
    )
    if slices:
        # Compute instances of one GPU instance all show its memory, so weigh, don't add up.
        whole = max(sum(mig.memory_mib or 0 for mig in gpu.mig_devices), gpu.memory_mib or 0)
        ours = sum(mig.memory_mib or 0 for mig in slices)
        record.mig_share = ours / whole if ours else len(slices) / len(gpu.mig_devices)
    for name, asked in plan.asked.items():
        restore = "pending" if name in plan.settings.given() else None
        record.settings[name] = Setting(asked.text, asked.source, restore=restore)
    return record
