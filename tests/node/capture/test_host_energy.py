"""The real sampler on meters' files that the tests fill, on a clock of our own."""

import json
import os
import re
import stat
import time
from pathlib import Path

import pytest

from gpuhooks.analysis.report.job import report_without_marks
from gpuhooks.analysis.report.page import page
from gpuhooks.analysis.report.run import Run
from gpuhooks.hardware.meters.choice import Machine, best_meter
from gpuhooks.hardware.meters.rapl import Rapl
from gpuhooks.node.capture import governing
from gpuhooks.policy.plan import Governing
from gpuhooks.records import store
from support.cluster import public_folder
from support.ledgers import being
from support.replay import Replay
from support.site import until

AMD_RANGE_UJ = 65_532_610_987
SHARE = len(os.sched_getaffinity(0)) / os.cpu_count()


class Metered(Replay):
    """`files` gives each file's text, from the seconds since the start."""

    def __init__(self, folder, files, gpus="h100", **site):
        super().__init__(folder, gpus, **site)
        self.files, self.root = files, Path(Machine(self.sim.simulation).root)
        self.fill()

    def fill(self):
        for name, text in self.files(self.now - 1000).items():
            (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    def go(self, seconds, step_s=5):
        for _ in range(round(seconds / step_s)):
            sampler, self.sampler = self.sampler, None
            self.run(step_s, step_s)
            self.sampler = sampler
            self.fill()
            if sampler:
                sampler.step(self.now)
                while sampler.meter.is_reading:
                    time.sleep(0.0005)

    def begin(self, job=7, **fields):
        claim = self.start(job, **fields)
        self.go(0.001, 0.001)
        return claim

    def report(self, claim):
        return report_without_marks(Run([self.end(claim)]))


def zone(number, name, joules, kind="intel-rapl"):
    texts = {"name": name, "max_energy_range_uj": AMD_RANGE_UJ}
    texts["energy_uj"] = round(1e6 * joules + 987_654_321) % AMD_RANGE_UJ
    return {f"sys/class/powercap/{kind}:{number}/{key}": text for key, text in texts.items()}


def rapl(s):
    """440 W in all. The other zones are within these two, or contain them."""
    return {
        **zone("0", "psys", 700 * s),
        **zone("a", "package-0", 400.4 * s),
        **zone("a/intel-rapl:a:0", "dram", 39.6 * s),
        **zone("a:0", "dram", 39.6 * s),
        **zone("a:1", "core", 300 * s),
        **zone("0", "package-0", 400.4 * s, "intel-rapl-mmio"),
    }


def cray(s, startup=1, accelerators=2, cpu=True):
    """300 W besides the accelerators."""
    joules = {f"accel{n}_energy": 9e8 + 500 * s for n in range(accelerators)}
    joules |= {"energy": 5e9 + 1300 * s} | ({"cpu_energy": 100 * s} if cpu else {})
    texts = {name: f"{each:.0f} J 1784929200280410 us" for name, each in joules.items()}
    texts |= {"startup": startup, "freshness": round(10 * s)}
    return {f"sys/cray/pm_counters/{name}": text for name, text in texts.items()}


def acpi(watts, number=0, label="BMC", under=""):
    top = f"sys/class/hwmon/hwmon{number}"
    return {
        f"{top}/name": "power_meter",
        f"{top}/{under}power1_oem_info": label,
        f"{top}/{under}power1_average": round(1e6 * watts),
    }


def grace(_):
    labels = {"Module": 700, "Grace": 120, "CPU": 90, "SysIO": 5}
    meters = (
        acpi(w, n, f"{k} Power Socket 0", "device/") for n, (k, w) in enumerate(labels.items())
    )
    return {name: text for meter in meters for name, text in meter.items()}


def test_rapl_wraps_three_times_in_a_job_that_is_sampled_once_a_minute(tmp_path):
    """At 400 W the package wraps every 164 s."""
    with Metered(tmp_path, rapl) as node:
        claim = node.begin(interval_s=60)
        node.go(555)
        report = node.report(claim)
    assert report.host_energy_j == pytest.approx(440 * 555 * SHARE, rel=0.002)
    assert (report.host_energy_source, report.host_energy_partial) == ("rapl", False)
    assert report.energy_j == pytest.approx(80 * 555, rel=0.001)
    assert "of CPUs and memory only, by RAPL" in "\n".join(page(report))


@pytest.mark.parametrize(
    ("files", "gap_s", "watts"), [(rapl, 50, 440), (rapl, 170, None), (cray, 900, 300)]
)
def test_a_new_sampler_goes_on_unless_its_gap_can_hide_a_wrap(tmp_path, files, gap_s, watts):
    with Metered(tmp_path, files) as node:
        claim = node.begin()
        node.go(15)
        earlier = store.load_totals(claim.record)
        node.go(30)
        node.kill_sampler()
        store.save_totals(claim.record, earlier, claim.readers)  # A kill saves nothing.
        node.go(gap_s, gap_s)
        node.restart_sampler()
        node.go(30)
        report = node.report(claim)
    assert report.host_energy_j == (watts and pytest.approx(watts * (75 + gap_s) * SHARE, 0.002))
    assert ("may have wrapped unseen" in "\n".join(page(report))) == (watts is None)


def test_the_time_after_a_sampler_that_never_came_back_is_said_to_be_lacking(tmp_path):
    with Metered(tmp_path, cray) as node:
        claim = node.begin()
        node.go(30)
        node.kill_sampler()
        node.go(300, 300)
        report = node.report(claim)
    assert report.host_energy_j == pytest.approx(300 * 25 * SHARE, rel=0.01)
    assert report.host_energy_partial
    assert report.hosts[0].energy_missing_s == pytest.approx(305, abs=1)
    assert "Host energy: at least" in "\n".join(page(report))


def test_a_user_sees_no_raw_or_fine_reading_of_rapl(tmp_path):
    """The load changes every 0.1 s. Two jobs begin 0.3 s apart, and are saved at every tick."""

    def files(s):
        return zone("0", "package-0", 200 * s + 7.123457 * (round(10 * s) % 7))

    seen = {7: set(), 8: set()}
    with Metered(tmp_path, files) as node:
        claims = {7: node.begin(interval_s=0.1)}
        node.go(0.3, 0.1)
        claims[8], short = node.begin(8, interval_s=0.1), None
        for tick in range(80):
            node.go(0.3, 0.3)
            short = node.begin(9) if tick == 25 else short
            if tick == 45:  # A window has closed within it.
                assert "over 10 s or more" in node.report(short).hosts[0].energy_problem
            for job, claim in claims.items():
                node.sampler._jobs[claim.id].save()  # as `report` in the job has it do
                node.sampler._spool.flush()
                if (meter := store.load_totals(claim.record).meter) and meter.joules:
                    at_s = round(meter.until_s + node.summaries[claim.id].started_boot_s, 1)
                    seen[job].add((at_s, meter.last_w))
        state = Path(node.layout.private, "meter.json")
        (raw_j,) = json.loads(state.read_text())["values"].values()
        assert stat.S_IMODE(state.stat().st_mode) == 0o600
        others = [p for p in tmp_path.rglob("*") if p.is_file() and p != state]
        texts = [p.read_text(errors="replace") for p in others if node.root not in p.parents]
        assert not re.search(rf"{raw_j:.2f}|{1e6 * raw_j:.0f}", "".join(texts))
    assert seen[7] == seen[8]
    (first_s, first_w), (second_s, second_w) = sorted(seen[7])
    assert min(first_s - 1000, second_s - first_s) >= 10
    assert type(first_w) is type(second_w) is int


@pytest.mark.parametrize(
    ("files", "site", "source", "watts"),
    [
        (lambda s: cray(s) | acpi(900) | rapl(s), {"acpi_meter": "without_gpus"}, "cray", 300),
        (lambda s: acpi(900) | rapl(s), {"acpi_meter": "without_gpus"}, "acpi", 900),
        (lambda s: acpi(900) | rapl(s), {}, "rapl", 440),
        (lambda s: acpi(9) | acpi(9, 1) | rapl(s), {"acpi_meter": "without_gpus"}, "rapl", 440),
        (grace, {"acpi_meter": "with_gpus"}, "grace", 120),
        (rapl, {"host_energy": False}, None, None),
        (lambda s: acpi(900), {}, None, None),
        (lambda s: grace(s) | rapl(s), {"gpus": "gh200"}, None, None),
        (lambda s: acpi(900), {"gpus": "gh200", "acpi_meter": "without_gpus"}, None, None),
        (lambda s: cray(s, cpu=False), {"gpus": "gh200"}, "cray", 300),
    ],
)
def test_the_best_meter_is_taken_and_nothing_twice(tmp_path, files, site, source, watts):
    with Metered(tmp_path, files, **site) as node:
        claim = node.start(7)
        for gpu in node.summaries[claim.id].gpus:
            gpu.energy_covers = "module" if "gpus" in site else "board"
        node.claims.drafts.save(claim.id, node.summaries[claim.id])
        node.sampler.follow_claims(node.now)
        node.go(25)
        report = node.report(claim)
    assert report.host_energy_source == source
    assert report.host_energy_j == (watts and pytest.approx(watts * 25 * SHARE, rel=0.01))
    assert ("Host energy" in "\n".join(page(report))) == bool(source)


@pytest.mark.parametrize(("meter_w", "watts"), [(1000, 300), (600, None)])
def test_a_meter_with_the_gpus_in_it_loses_those_of_no_job_too(tmp_path, meter_w, watts):
    with Metered(tmp_path, lambda _: acpi(meter_w), "2xh100", acpi_meter="with_gpus") as node:
        node.show(0, watts=200)
        node.show(1, watts=500)
        claim = node.begin()
        node.go(40, 20)
        assert node.sim.clients(1) == set()
        report = node.report(claim)
    assert report.host_energy_j == (watts and pytest.approx(watts * 40 * SHARE, rel=0.1))
    assert watts or "less than the GPUs alone" in report.hosts[0].energy_problem


@pytest.mark.parametrize(
    ("files", "why"),
    [
        (lambda s: acpi(4_294_967.295), "no node can draw"),
        (lambda s: acpi(0), "no node can draw"),
        (lambda s: acpi(0 if 10 < s < 80 else 500), "went unread for 80 s"),
        (lambda s: cray(min(s, 20)), "stood still"),
        (lambda s: cray(s, startup=1 + (s > 20)), "began anew"),
        (lambda s: cray(s) | {"sys/cray/pm_counters/energy": "?"}, "holds no number"),
        (lambda s: zone("0", "package-0", 0), "stood still"),
        (lambda s: zone("0", "package-0", 100 * (s % 50)), "jumped"),
    ],
)
def test_impossible_is_unknown(tmp_path, files, why):
    with Metered(tmp_path, files, acpi_meter="without_gpus") as node:
        claim = node.begin(interval_s=10)
        node.go(90, 10)
        report = node.report(claim)
    assert (report.host_energy_j, report.host_energy_source) == (None, None)
    assert why in report.hosts[0].energy_problem


def test_the_governor_counts_the_jobs_share_of_the_hosts_power(tmp_path, monkeypatch):
    ticks = []
    monkeypatch.setattr(governing, "sample_of", lambda *given: ticks.append(given[-1]))
    with Metered(tmp_path, cray) as node:
        claim = node.begin()
        job = node.sampler._jobs[claim.id]
        terms = Governing(node.sim.uuids, [990, 1980], 1980, 0.05, 5, False)
        governor = governing.JobGovernor(node.claims, job, terms, lambda *_: None)
        governor.take(node.now, {}, {})
        node.go(15)
        job.totals.meter.node_cpus = 4 * job.totals.host.cpus
        governor.take(node.now, {}, {})
    assert ticks == [None, pytest.approx(300 / 4, abs=0.5)]


def test_rapl_is_read_twice_a_window_and_its_windows_are_no_longer_for_that(tmp_path, monkeypatch):
    reads, read = [], Rapl.read
    monkeypatch.setattr(Rapl, "read", lambda meter: reads.append(meter) or read(meter))
    with Metered(tmp_path, rapl) as node:
        node.begin()
        reads.clear()
        node.go(67, 1)
        windows = node.sampler.meter._thread.windows
    assert len(reads) <= 3 * 6 + 1  # a third, if the second has come a moment too soon
    assert [round(each.until_s - each.from_s) in (10, 11) for each in windows] == [True] * 6


def test_a_meter_that_hangs_holds_up_no_tick(tmp_path):
    with Metered(tmp_path, lambda _: acpi(500), acpi_meter="without_gpus") as node:
        (path := node.root / "sys/class/hwmon/hwmon0/power1_average").unlink()
        os.mkfifo(path)
        claim = node.start(7)
        node.run(1)
        until(lambda: node.run(1) or node.sampler._jobs[claim.id].totals.meter, "the meter")
        node.run(20)
        report = node.report(claim)
        assert node.sampler.meter.is_reading
        path.write_text("1")
    assert report.gpus[0].samples == report.duration_s
    assert report.hosts[0].energy_problem == "the meter has not answered"


@pytest.mark.root
def test_a_user_who_cannot_read_rapl_gets_null_and_no_noise():
    with public_folder() as folder, Metered(folder, rapl) as node:
        for path in node.root.rglob("energy_uj"):
            path.chmod(0o400)
        claim = node.start(7)
        with being("nobody"):
            node.sampler.meter.step(node.sampler._jobs.values(), node.now)
            until(lambda: not node.sampler.meter.is_reading, "the search for a meter")
        node.go(25)
        report = node.report(claim)
        assert not (folder / "log").exists()
    assert (report.host_energy_j, report.hosts[0].energy_source) == (None, None)
    assert "Host energy" not in "\n".join(page(report))


def test_simulated_gpus_never_get_the_machines_meter(tmp_path, monkeypatch):
    listed, listdir = [], os.listdir
    with Replay(tmp_path) as node:
        monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
        assert best_meter(Machine(node.sim.simulation, vouched="with_gpus")) is None
        monkeypatch.undo()
    assert len(listed) == 4
    assert all(path.startswith(str(tmp_path)) for path in listed)
