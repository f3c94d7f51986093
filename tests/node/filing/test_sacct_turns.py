"""Many nodes' errands on one made-up clock, against a field whose looks and writes take time."""

import heapq
import itertools
import random
import types

import pytest

from gpuhooks.node.filing.sacct import errand
from gpuhooks.node.filing.sacct.merge import Look, Outcome
from gpuhooks.records.admin_comment import JobFigures
from gpuhooks.records.summary import Summary
from gpuhooks.system import files


class Field:
    """A write replaces it with what its node saw, and that node's parts."""

    def __init__(self, call_s):
        self.now, self.history, self.calls, self._call_s = 1000.0, [(0, set(), False)], 0, call_s

    def merge(self, own, parts, nodes, again):
        _, seen, rewritten = max(entry for entry in self.history if entry[0] <= self.now)
        outcome, self.calls = Outcome.FOUND, self.calls + 1
        if not seen >= parts.keys():
            outcome, self.calls = Outcome.WROTE, self.calls + 1
            self.now += self._call_s()
            seen, rewritten = seen | parts.keys(), rewritten or again
            self.history.append((self.now, seen, rewritten))
        missing = [node for node in nodes if node not in seen]
        return Look(outcome, JobFigures(missing_nodes=missing, rewritten=rewritten))


def run(monkeypatch, count, call_s, late_s, shared=None, dead=()):
    """Return the nodes that the field has in the end, and the number of calls."""
    field, order, queue = Field(call_s), itertools.count(), []
    monkeypatch.setattr(errand, "time", types.SimpleNamespace(time=lambda: field.now))
    monkeypatch.setattr(errand, "random", random.Random(count))
    for at in (at for at in range(1, count + 1) if at not in dead):
        summary = Summary(1, "7", 0, f"n{at}", 0, 0, "someone", 900, 0, nodelist=f"n[1-{count}]")
        summary.duration_s = 100 + late_s()
        steps = errand.errand(summary, shared, field.merge, errand.ROW_S)
        heapq.heappush(queue, (900 + summary.duration_s, next(order), steps))
    while queue:
        field.now, _, steps = heapq.heappop(queue)
        if (pause_s := next(steps, None)) is not None:
            heapq.heappush(queue, (field.now + max(0, pause_s), next(order), steps))
    return max(field.history)[1], field.calls


def names(*numbers):
    return {f"n{at}" for at in numbers}


@pytest.mark.parametrize("count", [2, 3, 8, 32])
@pytest.mark.parametrize("slowest_s", [0.1, 2, 15])
def test_no_part_is_lost_when_writes_cross(monkeypatch, count, slowest_s):
    for seed in range(10):
        draw = random.Random(seed).uniform
        found, _ = run(monkeypatch, count, lambda: draw(0.01, slowest_s), lambda: draw(0, 5))  # noqa: B023
        assert found == names(*range(1, count + 1)), seed


def test_taking_turns_costs_three_calls_a_node(monkeypatch):
    found, calls = run(monkeypatch, 256, lambda: 0.1, lambda: 0)
    assert (len(found), calls) == (256, 3 * 256)


def test_a_shared_ledger_makes_it_three_calls_a_job_and_is_not_needed(monkeypatch, tmp_path):
    ledger = tmp_path / "ledger"
    first = files.make_folder(f"{ledger}/n1")

    def job(**options):
        return run(monkeypatch, 8, lambda: 0.1, lambda: 0, str(ledger), **options)

    assert job() == (names(*range(1, 9)), 3)
    assert job(dead=[5])[0] == names(1, 2, 3, 4, 6, 7, 8)
    assert job(dead=[1])[0] == names(*range(2, 9))
    assert files.names_in(f"{first}/sacct") == []
    (ledger / "n1").chmod(0o777)  # a user could put a part there
    found, calls = job()
    assert (found, calls >= 3 * 8) == (names(*range(1, 9)), True)
