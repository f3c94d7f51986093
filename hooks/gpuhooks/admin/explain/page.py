"""The text of `gpuhooks explain`."""

from __future__ import annotations

from collections.abc import Iterator

from gpuhooks.admin.explain.dry_run import DryRun
from gpuhooks.hardware.device import ClockRange
from gpuhooks.policy.config import Config
from gpuhooks.policy.plan import Governing, GpuPlan


def describe(config: Config, outcome: DryRun) -> Iterator[str]:
    job, gpus, plan = outcome.job, outcome.gpus, outcome.plan
    keys = ("user", "partition", "account", "qos", "reservation", "node")
    yield f"Config: {config.path or 'none, so nothing is changed'}"
    yield "Job: " + ", ".join(f"{key} {getattr(job, key)}" for key in keys if getattr(job, key))
    alike: dict[tuple[str, ...], list[str]] = {}
    for gpu, gpu_plan in zip(gpus, plan.gpus):
        model = gpu.name + (" (simulated)" if gpu.simulated else "")
        lines = [*_describe_gpu(config, gpu_plan, plan.governing)]
        if ceiling := config.ceiling_of(gpu, job.node):
            unit = "%" if ceiling.percent else " W"
            lines.append(f"ceiling   {ceiling.amount:g}{unit}, which outranks any higher limit")
        alike.setdefault((model, *lines), []).append(str(gpu.nvml_index))
    for (model, *lines), indices in alike.items():
        yield from ("", f"GPU {', '.join(indices)}: {model}")
        yield from (f"  {line}" for line in lines)
    yield ""
    yield from (f"Notice: {notice}" for notice in plan.notices)
    yield from (f"Refusal: {refusal}" for refusal in plan.refusals)
    if plan.refusals:
        yield "The job would stop at its start."
        return
    mps = ", with a private MPS daemon" if plan.mps else ""
    captured = any(gpu_plan.captured for gpu_plan in plan.gpus)
    sampled = f"sampled every {plan.interval_s:g} s" if captured else "not sampled"
    yield f"The job would run, {sampled}{mps}."


def _describe_gpu(config: Config, plan: GpuPlan, governing: Governing | None) -> Iterator[str]:
    if plan.rule is None:
        yield f"no rule matches, mode {plan.mode}"
    else:
        yield f"rule {plan.rule} (line {config.rules[plan.rule - 1].line}), mode {plan.mode}"
    if plan.asked:
        asked = (f"{name} {ask.text} ({ask.source})" for name, ask in plan.asked.items())
        yield f"asked     {', '.join(asked)}"
    if governing and plan.uuid in governing.gpus:
        yield f"set       {', '.join(filter(None, ['clock auto', str(plan.settings)]))}"
        clocks = ClockRange(governing.clocks_mhz[0], governing.clocks_mhz[-1])
        yield f"governor  may lock {clocks}, for a slowdown of up to {100 * governing.slowdown:g} %"
    else:
        yield f"set       {plan.settings or 'nothing'}"
    if plan.baseline:
        yield f"baseline  {plan.baseline}"
    if not plan.shown:
        yield "hidden from tasks"
    if not plan.captured:
        yield "not sampled"
