"""Any order of hooks, crashes, faults and repairs leaves an unclaimed GPU clean or marked."""

import itertools
import os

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

from gpuhooks.hardware.simulator.node import Fault
from gpuhooks.node.control.claims import Claims
from support.forkserver import ForkServer
from support.node import SimulatedNode

MINORS = (0, 1, 2)  # no job ever gets minor 3
REQUESTS = {
    "": {},
    "gpu-clock=1320": {"clock": [1320, 1320]},
    "gpu-clock=600-900 gpu-power=300": {"clock": [600, 900], "power": 300},
    "gpu-power=250 gpu-compute-mode=exclusive gpu-optional": {"power": 250, "compute_mode": 3},
    "gpu-clock=900 gpu-power=9000": {},
}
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

    @initialize(shared=st.booleans(), baseline=st.booleans(), persistence=st.booleans())
    def set_up(self, shared, baseline, persistence):
        self.shared, self.baseline = shared, {"power": 500} if baseline else {}
        self.node.configure(
            filters={"ours": [{"devices": [self.node.index(minor) for minor in MINORS]}]},
            baseline=[{"devices": "ours", **self.baseline}] if baseline else None,
            capture={"interval": "60s"},
        )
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
                assert self.node.changed().get(minor, {}) == self.baseline | REQUESTS[comment]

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

    @invariant()
    def an_unclaimed_gpu_is_at_its_baseline_or_dirty(self):
        for minor in MINORS:
            uuid = self.node.uuid(minor)
            if not self.claims.on(uuid) and uuid not in self.claims.journals.dirty():
                assert self.node.changed().get(minor, {}) == self.baseline
                persistence = self.node.sim().state(self.node.index(minor)).persistence
                assert self.baseline or persistence == self.persistence

    @invariant()
    def no_other_gpu_was_written(self):
        assert self.node.written() <= (set(MINORS) if self.baseline else self.asked_for)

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
        max_examples=int(os.environ.get("GPUHOOKS_TEST_EXAMPLES", 10)),
        stateful_step_count=25,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=limits)
