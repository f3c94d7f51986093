"""A config, a job, its request and its GPUs make a Plan.

Messages name a GPU's model but never the GPU or the node, so that a job hears each of them once.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from gpuhooks.hardware.device import ClockRange, Gpu, Settings
from gpuhooks.policy.baseline import baseline_profiles, fit_baseline
from gpuhooks.policy.config import Config
from gpuhooks.policy.limits import Unmet, fit, is_ceiling, is_given, was_snapped
from gpuhooks.policy.plan import Asked, Governing, GpuPlan, Plan, Policing
from gpuhooks.policy.request import SETTINGS, Request, Wish, request_name
from gpuhooks.policy.rules import Limit, Rule
from gpuhooks.policy.values import AUTO, Value, suggestion
from gpuhooks.slurm.job import Job
from gpuhooks.system.data import dataclass, field, replace

GRES_MPS = "MPS for --gres=mps"
_TICKS = 5  # in each window of the governor, at least
_SHARED = "the job shares its GPU, and this would affect the others on it"


def make_plan(
    config: Config,
    job: Job,
    request: Request,
    gpus: Sequence[Gpu],
    *,
    groups: Collection[str] = (),
    shared: Collection[str] = (),
    doubts: Sequence[str] = (),
    observe_because: str | None = None,
) -> Plan:
    """Plan for the job's `gpus`, of which it shares those whose UUIDs are in `shared`.

    `doubts` say why some of its GPUs are unknown; with any, nothing is changed.
    """
    return _Planner(config, job, request, groups, shared, doubts, observe_because).plan(gpus)


@dataclass
class _Target:
    gpu: Gpu
    rule: Rule | None
    mode: str
    shown: bool
    profiles: dict[str, str] = field(default_factory=dict)


@dataclass
class _Planner:
    config: Config
    job: Job
    request: Request
    groups: Collection[str]
    shared: Collection[str]
    doubts: Sequence[str]
    observe_because: str | None

    def __post_init__(self) -> None:
        self.notices = list(self.request.notices)
        self.refusals: list[str] = []
        self.rules = [r for r in self.config.rules if not r.match.misses(self.job, self.groups)]
        profile = self.request.profile
        self.profile = self.config.profiles.get(profile.value, {}) if profile else {}
        self.strict = False  # whether a request that can't be met stops the job
        self.governing: Governing | None = None
        self.own: set[str] = set()  # the GPUs that are enforced, and that the job has to itself

    def plan(self, gpus: Sequence[Gpu]) -> Plan:
        targets = [self._target(gpu) for gpu in gpus]
        modes = self._possible_modes() if self.doubts else {target.mode for target in targets}
        self.strict = "enforce" in modes and not self.request.optional and not self.observe_because
        self.own = {t.gpu.uuid for t in targets if t.mode == "enforce"} - set(self.shared)

        for message in self.request.malformed:
            (self.refusals if self.strict else self.notices).append(message)
        self._check_profile()
        self._apply_filter(targets)
        self._report_unreached(targets, modes)
        shown = [target for target in targets if target.shown]
        self.governing = governing = self._governing(shown)
        plans = [self._plan_gpu(target) for target in targets]
        if any(gpu.power_group for gpu in gpus):
            self._agree(gpus, plans)
        mps, gres_mps = self._mps(shown), self._gres_mps(shown, modes)
        interval_s = self._interval(modes)
        if governing and interval_s > (longest_s := governing.window_s / _TICKS):
            if self.request.sample:
                self.notices.append(f"gpu-sample becomes {longest_s:g} s, for gpu-clock=auto")
            interval_s = longest_s
        if self.refusals:
            plans = [replace(plan, settings=Settings()) for plan in plans]
            mps = gres_mps = governing = None
        notices, refusals = (list(dict.fromkeys(said)) for said in (self.notices, self.refusals))
        sliced = any(target.gpu.mig_enabled for target in shown)
        exclusive = self.config.mps.compute_mode == "exclusive" and not sliced
        policing = self._policing(targets)
        return Plan(
            plans, interval_s, mps, notices, refusals, policing, gres_mps, exclusive, {}, governing
        )

    def _agree(self, gpus: Sequence[Gpu], plans: list[GpuPlan]) -> None:
        from gpuhooks.policy import together  # most nodes' hooks are spared it

        for setting, plan, why in together.agree(gpus, plans):
            asked = plan.asked[setting]
            what = f"{request_name(setting)}={asked.text}"
            (self._unmet if asked.required else self._skip)(what, why)

    def _governing(self, shown: Sequence[_Target]) -> Governing | None:
        firsts = [next(iter(self._wishes("clock", target)), None) for target in shown]
        wish = next((wish for wish in firsts if wish and wish.value == AUTO), None)
        if wish is None and self.request.slowdown and shown:
            self._skip(f"gpu-slowdown={self.request.slowdown.text}", "it is for gpu-clock=auto")
        if wish is None or all(target.mode != "enforce" for target in shown):
            return None
        from gpuhooks.policy import governing

        slowdowns = [t.rule.slowdown for t in shown if t.rule and t.rule.slowdown]
        slowdowns = [self.request.slowdown.value] if self.request.slowdown else slowdowns
        try:
            gpus = []
            for target, first in zip(shown, firsts):
                if target.mode != "enforce" or not (first and first.value == AUTO):
                    raise Unmet("the site's rules give it to only some of the job's GPUs on a node")
                allowed = target.rule.allow.settings.get("clock") if target.rule else None
                # To ask for what the site gives anyway needs no `allow`.
                given = target.rule.defaults.get("clock") if target.rule else None
                asked = given if given and given.value == AUTO else first
                gpus.append((target.gpu, self._limit("clock", asked, target) or allowed))
            slowdown = min(slowdowns, default=governing.DEFAULT_SLOWDOWN)
            return governing.terms_for(self.config, self.job, gpus, slowdown)
        except Unmet as reason:
            what = self._describe("clock", wish)
            (self._skip if wish.source == "default" else self._unmet)(what, reason)
            return None

    def _wishes(self, setting: str, target: _Target) -> list[Wish[Value]]:
        """The one that should win comes first."""
        # A request is for the GPUs that tasks see: a hidden display card must not refuse it.
        layers = [self.request.settings, self.profile] if target.shown else []
        layers.append(target.rule.defaults if target.rule else {})
        may_be_auto = target.shown and not self.request.declines_auto
        wishes = (layer[setting] for layer in layers if setting in layer)
        return [wish for wish in wishes if may_be_auto or wish.value != AUTO]

    def _policing(self, targets: Sequence[_Target]) -> Policing:
        if self.job.runner_pid or {target.mode for target in targets} != {"enforce"}:
            return Policing()
        idle, kill = self.config.idle, self.config.kill_leftovers
        exempt_qos: list[str] = []
        for match in idle.exempt:
            if any(match.fits_gpu(target.gpu) for target in targets):
                if not (missed := match.misses(self.job, self.groups)):
                    return Policing(kill)
                if missed == ["qos"] and self.job.qos is None:
                    exempt_qos += match.job["qos"]
        return Policing(
            kill, idle.warn_after_s, idle.cancel_after_s, exempt_qos, idle.warn_unused_after_s
        )

    def _target(self, gpu: Gpu) -> _Target:
        rule = next((rule for rule in self.rules if rule.match.fits_gpu(gpu)), None)
        mode = self.config.mode_under(rule)
        if mode == "enforce" and (self.doubts or self.observe_because):
            mode = "observe"
        return _Target(gpu, rule, mode, shown=not (mode == "enforce" and rule and rule.hide))

    def _possible_modes(self) -> set[str]:
        """The modes that the config could give a GPU of this job, whatever its model."""
        modes = set()
        for rule in self.config.rules:
            missed = rule.match.misses(self.job, self.groups)
            if not missed or (missed == ["qos"] and self.job.qos is None):
                modes.add(self.config.mode_under(rule))
            if not missed and rule.match.devices is None:
                return modes
        return modes | {self.config.mode}

    def _unmet(self, what: str, reason: object) -> None:
        if self.strict:
            self.refusals.append(f"{what} is refused: {reason}")
        else:
            self._skip(what, reason)

    def _skip(self, what: str, reason: object) -> None:
        self.notices.append(f"{what} is not applied: {reason}")

    def _changes(self) -> Iterator[str]:
        """The requests that would change a GPU."""
        for setting, wish in self.request.settings.items():
            yield self._describe(setting, wish)
        if self.request.profile and self.request.profile.value in self.config.profiles:
            yield f"gpu-profile={self.request.profile.text}"
        if self.request.mps:
            yield "gpu-mps"

    def _describe(self, setting: str, wish: Wish[Value]) -> str:
        if wish.source == "default":
            return f"the site's default {setting} {wish.text}"
        if wish.source == "profile" and self.request.profile:
            return f"gpu-profile={self.request.profile.text} ({setting} {wish.text})"
        return f"{request_name(setting)}={wish.text}"

    def _check_profile(self) -> None:
        wish = self.request.profile
        if wish and wish.value not in self.config.profiles:
            hint = suggestion(wish.value, self.config.profiles)
            self._unmet(f"gpu-profile={wish.text}", f"there is no such profile; {hint}")

    def _apply_filter(self, targets: Sequence[_Target]) -> None:
        wish = self.request.filter
        if wish is None:
            return
        what, wanted = f"gpu-filter={wish.text}", self.config.filters.get(wish.value)
        if wanted is None:
            hint = suggestion(wish.value, self.config.filters)
            self._unmet(what, f"there is no such filter; {hint}")
        elif self.doubts:
            self._unmet(what, "; ".join(self.doubts))
        elif all(target.mode != "enforce" for target in targets):
            self._skip(what, self._why_passive(targets[0].mode if targets else None))
        elif not any(target.shown and wanted.matches(target.gpu) for target in targets):
            self._unmet(what, "none of the job's GPUs on a node passes that filter")
        else:
            for target in targets:
                target.shown = target.shown and wanted.matches(target.gpu)

    def _why_passive(self, mode: str | None) -> str:
        if mode is None:
            return "the job has no GPU here"
        if mode == "observe" and self.observe_because:
            return f"gpuhooks is in observe mode ({self.observe_because})"
        if self.config.path is None and mode == self.config.mode:
            return "there is no gpuhooks.yaml, so gpuhooks is in observe mode"
        return f"gpuhooks is in {mode} mode"

    def _report_unreached(self, targets: Sequence[_Target], modes: Collection[str]) -> None:
        """Answer the requests that get as far as no GPU, or a GPU that is not enforced."""
        changes = list(self._changes())
        what = ("the request " if len(changes) > 1 else "") + " ".join(changes)
        shown = [target for target in targets if target.shown]
        if self.doubts and what:
            self._unmet(what, "; ".join(self.doubts))
        elif self.doubts:
            if set(modes) != {"off"} and not self.request.filter:
                self.notices += [f"nothing is changed on any GPU: {why}" for why in self.doubts]
        elif targets and not shown and what:
            self._unmet(what, "the site hides all of the job's GPUs on a node")
        elif targets and not shown:
            self.notices.append("the site hides all of the job's GPUs on a node from its tasks")
        elif what and not targets:
            self._skip(what, self._why_passive(None))
        elif what:
            for mode in sorted({target.mode for target in shown} - {"enforce"}):
                part = " to some GPUs" if "enforce" in modes else ""
                self.notices.append(f"{what} is not applied{part}: {self._why_passive(mode)}")

    def _plan_gpu(self, target: _Target) -> GpuPlan:
        enforced = target.mode == "enforce"
        asked = {}
        fitted: dict[str, Any] = {}
        for setting in SETTINGS:
            wishes = self._wishes(setting, target)
            if wishes and is_given(setting, wishes[0].value, target.gpu):
                continue
            if wishes:
                required = enforced and self.strict and wishes[0].source != "default"
                asked[setting] = Asked(wishes[0].text, wishes[0].source, required)
            if enforced:
                fitted[setting] = self._first_that_fits(setting, wishes, target)
        baseline = Settings()
        if enforced:
            baseline, notices = fit_baseline(self.config, target.gpu, self.job.node)
            self.notices += notices
        return GpuPlan(
            uuid=target.gpu.uuid,
            rule=target.rule.number if target.rule else None,
            mode=target.mode,
            asked=asked,
            settings=Settings(**fitted),
            baseline=baseline,
            shown=target.shown,
            withheld=enforced and bool(target.rule and target.rule.hide),
            captured=target.mode != "off" and self.config.capture.devices.matches(target.gpu),
            profiles=target.profiles | baseline_profiles(self.config, target.gpu, self.job.node),
        )

    def _first_that_fits(
        self, setting: str, wishes: Sequence[Wish[Value]], target: _Target
    ) -> object:
        """Fall back, or an impossible optional request would be a way round the site's default."""
        for wish in wishes:
            if wish.value == AUTO:
                if self.governing:
                    target.profiles |= {"job clock": wish.profile} if wish.profile else {}
                    return None
                continue
            what = self._describe(setting, wish)
            try:
                fitted = fit(setting, wish.value, target.gpu, self._limit(setting, wish, target))
            except Unmet as reason:
                (self._skip if wish.source == "default" else self._unmet)(what, reason)
                if self.strict:
                    break
                continue
            if wish.source != "default":
                self.notices += (f"{what} {how}" for how in _adapted(wish, fitted, target.gpu))
            if wish.profile:
                target.profiles[f"job {setting}"] = wish.profile
            return fitted
        return None

    def _limit(self, setting: str, wish: Wish[Value], target: _Target) -> Limit:
        if target.gpu.uuid in self.shared:
            raise Unmet(_SHARED)
        if target.gpu.group(setting):
            from gpuhooks.policy import together

            together.need_whole(target.gpu, setting, self.own)
        if wish.source == "default":
            return None
        allow, profile = target.rule.allow if target.rule else None, self.request.profile
        if allow and wish.source == "profile" and profile and profile.value in allow.profiles:
            return None
        if allow is None or setting not in allow.settings:
            raise Unmet(_not_allowed(target))
        return allow.settings[setting]

    def _mps(self, shown: Sequence[_Target]) -> Asked | None:
        wish = self.request.mps
        if wish is None or all(target.mode != "enforce" for target in shown):
            return None
        for target in shown:
            if target.mode != "enforce":
                self._skip("gpu-mps", "the site does not enforce settings on all of the job's GPUs")
                return None
            if "mps" in target.gpu.lacks:
                self._unmet("gpu-mps", _no_mps(target.gpu))
                return None
            if target.gpu.uuid in self.shared:
                self._unmet("gpu-mps", _SHARED)
                return None
            if not (target.rule and target.rule.allow.mps):
                self._unmet("gpu-mps", _not_allowed(target))
                return None
        return Asked(wish.text, wish.source, self.strict)

    def _gres_mps(self, shown: Sequence[_Target], modes: Collection[str]) -> Asked | None:
        """Slurm has granted it, so it needs no `allow`."""
        if not (self.job.gres_mps and self.config.mps.gres):
            return None
        passive = sorted({target.mode for target in shown} - {"enforce"})
        if self.doubts and "enforce" in modes:
            self._unmet(GRES_MPS, "; ".join(self.doubts))
        elif self.doubts or passive:
            self._skip(GRES_MPS, self._why_passive(min(passive or modes)))
        elif shown and "mps" in shown[0].gpu.lacks:  # Slurm's share of the GPU is still the job's
            self._skip(GRES_MPS, _no_mps(shown[0].gpu))
        elif shown:
            return Asked("yes", "default", self.strict)
        return None

    def _interval(self, modes: Collection[str]) -> float:
        wish, capture = self.request.sample, self.config.capture
        if wish is None:
            return capture.interval_s
        what, least = f"gpu-sample={wish.text}", min(capture.min_interval_s, capture.interval_s)
        if not set(modes) - {"off"}:
            self._skip(what, self._why_passive("off" if modes else None))
        elif wish.value < least:
            self._unmet(what, f"the allowed range is {least:g}-60 s")
        else:
            return wish.value
        return capture.interval_s


def _adapted(wish: Wish[Value], fitted: ClockRange | float | str, gpu: Gpu) -> Iterator[str]:
    """How the value that is set differs from what the job may expect."""
    if isinstance(fitted, ClockRange) and is_ceiling(wish.value, gpu):
        yield f"becomes a ceiling of {fitted.max_mhz} MHz, since {gpu.name} can't lock its clock"
    elif was_snapped(wish.value, fitted):
        yield f"becomes {fitted}, the nearest that {gpu.name} supports and the site allows"
    elif isinstance(fitted, float) and gpu.vendor == "amd":
        from gpuhooks.policy import together

        if meaning := together.meaning(gpu, fitted):
            yield f"is {meaning}"


def _no_mps(gpu: Gpu) -> str:
    return f"MPS is NVIDIA's; on {gpu.name}, processes run side by side without it"


def _not_allowed(target: _Target) -> str:
    allowed = []
    if target.rule:
        allow = target.rule.allow
        allowed = [request_name(setting) for setting in allow.settings]
        allowed += ["gpu-mps"] * allow.mps
        allowed += [f"gpu-profile={name}" for name in sorted(allow.profiles)]
    choices = f"only {', '.join(allowed)}" if allowed else "no GPU settings"
    return f"for this job on {target.gpu.name} the site allows {choices}"
