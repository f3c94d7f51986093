"""The five counts that must be zero. Each gives a line for every case.

What should have been comes from the diary, the witnesses, the simulator and Slurm. The product's
files are only what is judged, and none of its code reads them.
"""

import collections
import datetime
import json
import re
import time
from dataclasses import dataclass

from gpuhooks.hardware.simulator.physics import State
from soak.jobs import REQUESTS
from soak.lab import GPUS, uptime
from soak.mishaps import CAP_W
from support.site import settings_in

_DRAIN = re.compile(
    r"^\[(\S+)\] .*?(?:node (\w+) reason set to: (.*)|drain_nodes: node (\w+) state set to DRAIN)",
    re.MULTILINE,
)


@dataclass
class Row:
    array: str  # or the job's own id
    name: str
    state: str
    since: float  # its start. Infinite if it never ran.
    first_node: str
    comment: str


@dataclass
class Start:
    """Of a job's own code, on one GPU."""

    job: str
    node: str
    at: float
    gpu: int
    state: dict


class Evidence:
    def __init__(self, lab, mishaps):
        self._lab, self._mishaps, self._diary = lab, mishaps, mishaps.diary
        self._on_node = {node: [e for e in self._diary if e.node == node] for node in GPUS}
        self.prologs = collections.defaultdict(list)
        for line in (lab.work / "prologs").read_text().splitlines():
            job, node, at = line.split()
            self.prologs[job, node].append(float(at))
        self.starts = []
        for line in (lab.work / "starts").read_text().splitlines():
            job, node, at, gpu, state = line.split(maxsplit=4)
            self.starts.append(Start(job, node, float(at), int(gpu), json.loads(state)))
        self.rows = collections.defaultdict(list)
        columns = "--format=JobIDRaw,JobID,JobName,State,Submit,Start,NodeList,AdminComment"
        sacct = ("env", "SLURM_TIME_FORMAT=%s", "sacct", "-aDXnP", "-Snow-7days", columns)
        (lab.folder / "sacct").write_text("\n".join(map("|".join, listed := lab.ask(*sacct))))
        for job, label, name, state, submit, start, nodes, comment in listed:
            first = "".join(re.findall(r"^(n)\[?(\d+)", nodes)[0]) if nodes[0] == "n" else ""
            # An attempt that was requeued before its start had reached the database has none.
            since = start if start.isdecimal() else submit if state == "REQUEUED" else "inf"
            array, state = label.partition("_")[0], state.split()[0]
            self.rows[job].append(Row(array, name, state, float(since), first, comment))
        self.spool, self.archive = _records(lab.spool), _records(lab.archive)
        self.ledger = _ledger(lab.archive / "ledger")

    def counts(self):
        return {
            "healthy nodes drained": [*self._healthy_drained(), *self._mishaps.stayed_drained],
            "jobs started on a GPU known to be sick": list(self._started_on_sick()),
            "GPUs left set": list(self._left_set()),
            "records lost": list(self._lost()),
            "states that differ from Slurm's": list(self._differing()),
        }

    def drains(self):
        """The controller logs each one, however short."""
        log = (self._lab.folder / "slurm-log/slurmctld.log").read_text(errors="replace")
        booted = time.time() - uptime()
        for stamp, node, reason, by_slurm in _DRAIN.findall(log):
            at = datetime.datetime.fromisoformat(stamp).timestamp() - booted
            yield node or by_slurm, at, reason or "by Slurm itself"

    def _during(self, node, at):
        return [episode for episode in self._on_node[node] if episode.covers(node, at)]

    def _healthy_drained(self):
        for node, at, reason in self.drains():
            during = self._during(node, at)
            if not (reason.startswith("gpuhooks:") and any(each.may_drain for each in during)):
                yield f"{node} at {at:.2f}: {reason}; during {during}"

    def _prolog_of(self, start):
        return max(at for at in self.prologs[start.job, start.node] if at <= start.at)

    def _since_its_prolog(self, start):
        since = self._prolog_of(start)
        return [e for e in self._on_node[start.node] if e.start <= start.at and since <= e.end]

    def unexcused_starts(self):
        """While the driver fails or dawdles, a job that asks for nothing may find a setting."""
        return sum(not any(e.may_delay for e in self._since_its_prolog(s)) for s in self.starts)

    def _started_on_sick(self):
        """It could be known if the GPU was sick from before the job's Prolog."""
        for sick in (episode for episode in self._diary if episode.sick_gpu is not None):
            for start in self.starts:
                is_there = (start.node, start.gpu) == (sick.node, sick.sick_gpu)
                if is_there and sick.sickened < self._prolog_of(start) <= start.at < sick.cured:
                    yield f"job {start.job} at {start.at}, during {sick}"

    def _left_set(self):
        """Each job has noted how it found its GPUs, since the next would hide what was left."""
        models = {node: self._lab.sim(node).cards[0].model for node in GPUS}
        for start in self.starts:
            found = settings_in(State(**start.state), models[start.node])
            for asked in REQUESTS[self.rows[start.job][-1].name][2]:
                found.pop(asked, None)
            if not found:
                continue
            lately = self._since_its_prolog(start)
            if found.get("power") == CAP_W and any(each.what == "caps" for each in lately):
                del found["power"]
            if found and not any(episode.may_delay for episode in lately):
                yield f"job {start.job} found {found} on {start.node}.{start.gpu} at {start.at}"
        for node in GPUS:
            for minor, found in self._lab.changed(node).items():
                yield f"minor {minor} of {node} has {found} at the end"

    def _lost(self):
        """Each Prolog owes a closed record, its copy and a ledger line, and each job a summary."""
        places = {"spool": self.spool, "archive": self.archive, "shared ledger": self.ledger}
        for (job, node), prologs in self.prologs.items():
            for place, records in places.items():
                if (count := len(records[job, node])) != len(prologs):
                    yield f"job {job} had {len(prologs)} Prologs on {node}; the {place} has {count}"
        booted = time.time() - uptime()
        cancelled = {episode.detail for episode in self._diary if episode.what == "cancels"}
        for job, (*_, last) in self.rows.items():
            latest = max(self.prologs.get((job, last.first_node), [0])) + booted
            # A job that is cancelled as it is being requeued gets no further row.
            if last.state == "REQUEUED":
                if not cancelled & {job, last.array}:
                    yield f"job {job} was requeued, and never ran again"
            elif latest >= last.since and not last.comment.startswith("JS1:"):
                yield f"job {job} has no summary in sacct"

    def _differing(self):
        """A job's first node must have Slurm's word, and no node may have another."""
        places = {"spool": self.spool, "archive": self.archive, "shared ledger": self.ledger}
        for place, records in places.items():
            for (job, node), attempts in records.items():
                for record in attempts:
                    begun = [row for row in self.rows[job] if row.since <= record["started_at"]]
                    row, state = (begun or self.rows[job])[-1], record.get("state")
                    if state != row.state and (state or node == row.first_node):
                        yield f"job {job} is {row.state}, but {state} in the {place} of {node}"


def _records(top):
    """The closed ones, by job and node, with Slurm's state in place of their own."""
    found = collections.defaultdict(list)
    for path in top.glob("[0-9]*/[0-9]*/*/summary.json"):
        summary, facts = json.loads(path.read_text()), path.with_name("slurm.json")
        if summary["state"] != "running":
            state = json.loads(facts.read_text()).get("state") if facts.exists() else None
            totals = summary.get("totals") or {}
            record = {"started_at": summary["started_at"], "state": state}
            record["clocks"] = list((totals.get("governor") or {}).get("clock_s") or ())
            found[summary["job_id"], summary["node"]].append(record)
    return found


def _ledger(top):
    lines = [json.loads(x) for day in top.glob("*/*.jsonl") for x in day.read_text().splitlines()]
    latest = {
        (line["job_id"], line["node"], line["started_at"]): line
        for line in sorted(lines, key=lambda line: line["written_at"])
    }
    found = collections.defaultdict(list)
    for (job, node, _), line in latest.items():
        found[job, node].append(line)
    return found
