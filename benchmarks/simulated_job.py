"""A job under the real governor, on GPUs that play curves in simulated time.

Each node has its own governor, sampler's tick and wall clock. All ranks wait for the slowest. A
change of clock takes 0.1 to 0.8 s, the power reading is a mean over a second, and each counter has
noise of its own.
"""

import random
from dataclasses import dataclass

from gpuhooks.hardware.simulator import curves
from gpuhooks.hardware.simulator.programs import Course
from gpuhooks.node.governor.governor import Governor
from gpuhooks.node.governor.progress import sample_of
from gpuhooks.policy.plan import Governing
from gpuhooks.records.governor import PROBING, WATCHING, Receipt

STEPS = 5  # in a second
IDLE_W, EPOCH = 55, 1_800_000_000


def supported_clocks(lowest, top):
    """As the planner gives them to the governor."""
    return list(range(round(top), round(max(lowest, 0.4 * top)) - 1, -15))[::-1]


@dataclass
class Score:
    """The truth, and what the receipts say."""

    saved_pct: float
    slowdown_pct: float
    claimed_saved_pct: float
    claimed_slowdown_pct: float
    saved_j: float
    lost_s: float
    settled_s: float  # when the first node first ended its probing
    receipts: list
    clocks: list  # each second, what each node had asked for


class Node:
    def __init__(self, ranks, terms, job_id, rng, skew_s, noise, host_w):
        self.courses, self.terms, self.rng = ranks, terms, rng
        self.skew_s, self.noise, self.host_w = skew_s, noise, host_w
        receipt = Receipt(100 * terms.slowdown)
        self.governor = Governor(terms, job_id, receipt, EPOCH + skew_s)
        self.asked, self.mhz, self.lands_at = None, terms.top_mhz, None
        self.tick_step = rng.randrange(STEPS)
        self.shown = []
        self._rows = {}

    def rows(self):
        """Of each rank, were it not to wait."""
        return [self._row(course.phase.rows) for course in self.courses]

    def _row(self, rows):
        if (key := (id(rows), self.mhz)) not in self._rows:
            self._rows[key] = (
                curves.at(rows, self.mhz / self.terms.top_mhz) if rows else curves.WAITING
            )
        return self._rows[key]

    def step(self, step, shown):
        now, governor = EPOCH + (step + 1) / STEPS + self.skew_s, self.governor
        self.shown.append(shown)
        if step % STEPS == self.tick_step:
            gpus = [self._values(its) for its in zip(*self.shown)]
            governor.take(now, sample_of(gpus, self.terms.top_mhz, self.host_w))
            self.shown = []
        governor.advance(now)
        if governor.clock_mhz != self.asked:
            self.asked, self.lands_at = governor.clock_mhz, now + self.rng.uniform(0.1, 0.8)
        if self.lands_at and now >= self.lands_at:
            self.mhz, self.lands_at = self.asked or self.terms.top_mhz, None

    def _values(self, steps):
        pipe, dram, watts = (sum(its) / len(steps) for its in zip(*steps))
        return {
            "pipe_pct": 100 * pipe * self.rng.gauss(1, self.noise / 2),
            "dram_pct": 100 * dram * self.rng.gauss(1, self.noise / 2),
            "power_w": watts * self.rng.gauss(1, 0.01),
            "sm_clock_mhz": self.mhz,
            "util_pct": 100,
        }


class Job:
    def __init__(self, nodes, clocks, slowdown, noise, seed, skews_s=None, host_w=None):
        """`nodes` has the phases of each rank of each node."""
        rng, self.nodes = random.Random(seed), []
        for ranks, skew_s in zip(nodes, skews_s or [0] * len(nodes)):
            terms = Governing([""] * len(ranks), clocks, clocks[-1], slowdown, 5, len(nodes) > 1)
            courses = [Course(phases, noise, seed) for phases in ranks]
            self.nodes.append(Node(courses, terms, str(4242 + seed), rng, skew_s, noise, host_w))

    def run(self, seconds):
        nodes, first = self.nodes, self.nodes[0].courses[0]
        joules = joules_at_top = 0
        settled_s, clocks = 0, []
        for step in range(round(seconds * STEPS)):
            rows, wander = [node.rows() for node in nodes], first.wander(step / STEPS)
            slowest = max(row.time for its in rows for row in its)
            for node, its in zip(nodes, rows):
                shown = []
                for course, row in zip(node.courses, its):
                    if row.time < slowest:
                        row = curves.paced(row, row.time / slowest, IDLE_W)
                    pipe = row.tensor + row.fp64 + row.fp32
                    shown.append((pipe * wander, row.dram * wander, row.power_w))
                    joules += row.power_w / STEPS
                    top_w = (course.phase.rows or [curves.WAITING])[-1].power_w
                    joules_at_top += top_w * wander / slowest / STEPS
                    course.go(wander / slowest / STEPS)
                node.step(step, shown)
            if step % STEPS == 0:
                clocks.append([node.asked for node in nodes])
            if not settled_s and nodes[0].governor.receipt.state not in (PROBING, WATCHING):
                settled_s = step / STEPS
        return self._score(seconds, joules, joules_at_top, settled_s, clocks)

    def _score(self, seconds, joules, joules_at_top, settled_s, clocks):
        first = self.nodes[0].courses[0]
        # The same chance would have met the job at the top clock.
        chance = sum(map(first.wander, range(round(seconds)))) / seconds
        lost_s, joules_at_top = seconds - first.done_s / chance, joules_at_top / chance
        for node in self.nodes:
            node.governor.describe()
        receipts = [node.governor.receipt for node in self.nodes]
        claimed_j, claimed_s = sum(r.saved_j for r in receipts), max(r.lost_s for r in receipts)
        return Score(
            100 * (1 - joules / joules_at_top),
            100 * lost_s / (seconds - lost_s),
            100 * claimed_j / (joules + claimed_j),
            100 * claimed_s / (seconds - claimed_s),
            joules_at_top - joules,
            lost_s,
            settled_s,
            receipts,
            clocks,
        )
