"""Any order of hooks, crashes, faults, repairs and admins' orders keeps each GPU right."""

import itertools
import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.node.control.claims import Claims
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline
from support.depth import IS_LONG
from support.forkserver import ForkServer
from support.node import SimulatedNode
from support.site import until

MINORS = (0, 1, 2)  # no job ever gets minor 3
REQUESTS = {
    "": {},
    "gpu-clock=1320": {"clock": [1320, 1320]},
    "gpu-clock=600-900 gpu-power=300": {"clock": [600, 900], "power": 300},
    "gpu-power=250 gpu-compute-mode=exclusive gpu-optional": {"power": 250, "compute_mode": 3},
    "gpu-power=600": {"power": 600},
    "gpu-clock=900 gpu-power=9000": {},
}
CAPS = {"80%": 560, "400W": 400, "280": 280}
DEFAULT_W = 700
CRASHES = st.none() | st.fixed_dictionaries(
    {"victim": st.sampled_from(["worker", "both"]), "step": st.integers(1, 60)}
)
FAULTS = st.sampled_from([
    ("*", "error"), ("*Reset*", "error"), ("*SetPower*", "error"), ("*SetPower*", "ignore"),
    ("*SetGpuLocked*", "error"), ("*GetPowerManagementLimit", "error"), ("nvmlInit*", "error"),
])  # fmt: skip


class Hooks(RuleBasedStateMachine):
    def __init__(self, folder, installation):
        super().__init__()
        self.node = SimulatedNode(folder, installation)
        self.server = ForkServer(self.node)
        self.claims = Claims(self.node.layout())
        self.jobs, self.ids = {}, itertools.count(1)
        self.asked_for, self.faulty = set(), False
        self.is_off = self.has_been_off = self.has_been_capped = False
        self.ceiling_w = None  # of the latest `cap`, if that reported success
        self.is_settled = True  # no order has failed, or been left for the next hook
        self.by_hand = {}  # by minor, the limit that an admin last set

    @initialize(shared=st.booleans(), baseline=st.booleans(), persistence=st.booleans())
    def set_up(self, shared, baseline, persistence):
        self.shared, self.baseline = shared, {"power": 500} if baseline else {}
        self.config = {
            "filters": {"ours": [{"devices": [self.node.index(minor) for minor in MINORS]}]},
            "baseline": [{"devices": "ours", **self.baseline}] if baseline else None,
            "capture": {"interval": "60s"},
        }
        self.node.configure(**self.config)
        if shared:
            self.node.share_gpus()
        self.client = self.node.sim().attach()  # as a monitor would be, so that nothing unloads
        self.persistence = int(persistence)
        for index in range(4):
            with self.node.sim().changing(index) as state:
                state.persistence = self.persistence
        self.node.cli("recover")

    @rule(
        minors=st.sets(st.sampled_from(MINORS), min_size=1),
        comment=st.sampled_from(list(REQUESTS)),
        crash=CRASHES,
    )
    def prolog(self, minors, comment, crash):
        job = next(self.ids)
        busy = {minor for minor in minors if self.claims.on(self.node.uuid(minor))}
        self.jobs[job] = self.node.variables(job, ",".join(map(str, sorted(minors))), comment)
        self.asked_for |= minors
        self.server.run("prolog", self.jobs[job], **crash or {})
        survived = not crash or crash["victim"] == "worker"
        if survived and not self.faulty and not (self.shared and busy):
            for minor in minors:
                self.check(minor, {} if self.is_off else self.baseline | REQUESTS[comment])

    def limit(self, minor):
        return self.node.changed().get(minor, {}).get("power", DEFAULT_W)

    def check(self, minor, wanted):
        """The GPU has these settings, but for what the admin has ordered."""
        found, wanted = self.node.changed().get(minor, {}), dict(wanted)
        found_w, wanted_w = found.pop("power", DEFAULT_W), wanted.pop("power", DEFAULT_W)
        assert found == wanted
        if self.is_settled:
            # A limit set by hand may have taken the baseline's place.
            hand_w = self.by_hand.get(minor, DEFAULT_W)
            allowed = {min(wanted_w, hand_w)}
            if hand_w != DEFAULT_W and wanted_w == self.baseline.get("power"):
                allowed.add(hand_w)
            assert found_w in {min(watts, self.ceiling_w or watts) for watts in allowed}

    @precondition(lambda self: self.jobs)
    @rule(pick=st.integers(0, 10), crash=CRASHES)
    def epilog(self, pick, crash):
        """Any job's, so also a second one, or one that comes after its job was evicted."""
        env = list(self.jobs.values())[-1 - pick % len(self.jobs)]
        self.server.run("epilog", env, **crash or {})

    @rule(fault=FAULTS, minor=st.none() | st.sampled_from(MINORS))
    def fault(self, fault, minor):
        self.node.sim().set_faults(Fault(*fault, None if minor is None else self.node.index(minor)))
        self.faulty = True

    @rule(crash=CRASHES)
    def recover(self, crash):
        self.node.sim().set_faults()
        self.faulty = False
        if not self.server.run("recover", self.node.env, **crash or {}):
            assert self.claims.journals.dirty() == []

    @rule(limit=st.none() | st.sampled_from(list(CAPS)), racing=st.none() | st.sampled_from(MINORS))
    def cap(self, limit, racing):
        """Perhaps beside a Prolog that asks for more."""
        if racing is not None:
            job = next(self.ids)
            self.jobs[job] = self.node.variables(job, racing, "gpu-power=600")
            self.asked_for.add(racing)
            self.server.start("prolog", self.jobs[job])
        self.has_been_capped = True
        done = self.node.cli("cap", *[limit, "--for", "1h"] if limit else ["--lift"], check=False)
        assert self.faulty or done.returncode == 0, done.stdout + done.stderr
        self.is_settled = done.returncode == 0
        self.ceiling_w = CAPS.get(limit) if self.is_settled else None
        self.no_gpu_is_above_its_ceiling()
        if racing is not None:
            self.server.wait()

    @precondition(lambda self: self.ceiling_w and not self.faulty)
    @rule()
    def expire(self):
        """The hour passes."""
        with self.claims.lock():
            orders = json.loads((path := Path(self.node.layout().orders)).read_text())
            orders["caps"]["node"]["until"] -= 3600
            path.with_suffix(".new").write_text(json.dumps(orders))
            path.with_suffix(".new").rename(path)
        self.ceiling_w = None
        until(lambda: not self.node.processes("expiry"), "the cap to expire")

    @precondition(lambda self: not self.faulty)
    @rule(minor=st.sampled_from(MINORS), watts=st.sampled_from([230, 450, 550]))
    def set_by_hand(self, minor, watts):
        if watts <= (self.ceiling_w or watts):
            # Not between a helper's reading and its change: the driver has no way to guard that.
            lock = files.locked(self.claims.journals.lock(self.node.uuid(minor)), Deadline(30))
            with lock, self.node.sim().changing(self.node.index(minor)) as state:
                state.power_limit_mw = watts * 1000
            self.by_hand[minor] = watts

    @precondition(lambda self: not self.faulty)
    @rule()
    def switch(self):
        self.is_off, self.has_been_off = not self.is_off, True
        self.node.configure(**self.config, mode="off" if self.is_off else "enforce")
        self.node.cli("recover")  # as its timer does, or the sampler's helper
        until(lambda: not self.node.processes("follow"), "the sampler's helper")

    @invariant()
    def no_gpu_is_above_its_ceiling(self):
        assert max(map(self.limit, range(4))) <= (self.ceiling_w or DEFAULT_W)

    @invariant()
    def no_limit_that_was_set_by_hand_is_raised(self):
        for minor, watts in self.by_hand.items():
            assert self.limit(minor) <= watts

    @invariant()
    def an_unclaimed_gpu_is_at_its_baseline_or_dirty(self):
        for minor in MINORS:
            uuid = self.node.uuid(minor)
            if not self.claims.on(uuid) and uuid not in self.claims.journals.dirty():
                if self.has_been_off and not self.is_off and not self.has_baseline(uuid):
                    self.check(minor, {})  # its job began under off
                else:
                    self.check(minor, {} if self.is_off else self.baseline)
                persistence = self.node.sim().state(self.node.index(minor)).persistence
                is_held = self.baseline or self.ceiling_w or minor in self.by_hand
                assert is_held or not self.is_settled or persistence == self.persistence

    def has_baseline(self, uuid):
        return bool(self.claims.journals.load(uuid).baseline)

    @invariant()
    def no_other_gpu_was_written(self):
        ours = set(MINORS) if self.baseline else self.asked_for
        assert self.has_been_capped or self.node.written() <= ours

    def teardown(self):
        with self.node, self.server:
            if hasattr(self, "client"):
                os.close(self.client)


@pytest.mark.slow
def test_any_sequence_keeps_the_invariants(node, installation):
    folders = (node.folder / str(number) for number in itertools.count())

    @seed(int(os.environ.get("GPUHOOKS_TEST_SEED", 1)))
    def machine():
        (folder := next(folders)).mkdir()
        return Hooks(folder, installation)

    limits = settings(
        max_examples=int(os.environ.get("GPUHOOKS_TEST_EXAMPLES", 20 if IS_LONG else 3)),
        stateful_step_count=25,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=limits)
