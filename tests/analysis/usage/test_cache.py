"""The cache of `usage` and `node` changes no answer, spares the work, and is its owner's alone."""

import collections
import json
import os
import pwd
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import gpuhooks
from gpuhooks.analysis.usage import cache, day_files, day_sums, days
from gpuhooks.analysis.usage.records import Records
from gpuhooks.cli.main import main
from gpuhooks.records import ledger
from support.cluster import public_folder
from support.ledgers import DAY, HOUR, being, gpu_of, host_of, summary_of

NODES, DAYS = ("n1", "n2", "n3"), 3
FIRST_DAY = 1774656000  # 2026-03-28, the day before Europe's clocks change
ALL = "--since 2026-03-20"
USUAL = (
    f"usage --by user --sort unused {ALL}",
    f"usage --by day,model,profile,clock {ALL}",
    f"usage --by job -n 3 {ALL}",
    f"usage --by job -n 2 --sort wasted-pct {ALL}",
    f"usage --by job -n 3 --sort name {ALL}",
    f"usage --by account,month --qos long --user u1,u2 {ALL}",
    "usage --by qos --since 2026-03-28T15:20",
    f"usage --by partition,cluster {ALL} --until 2026-03-30T07:00",
)
OTHERS = (
    f"usage --by job {ALL}",
    f"usage --by job -n 3 --qos long --account a1 {ALL}",
    f"usage --by job -n 5 --profile p1 --user u0,u1 --sort energy {ALL}",
    f"usage --by job -n 2 --qos long --user u1 --account a1 --name test {ALL}",
    f"usage --by name --node n[1-2] {ALL}",
    f"usage --by node {ALL}",
    f"node {ALL}",
    "node n2 --since 2026-03-28T15:20",
)


class Site:
    """A ledger with wide, requeued, suspended and old jobs, ids that come round, and damage."""

    def __init__(self, folder, capsys, monkeypatch, seed=0):
        self.folder, self.capsys, self.monkeypatch = folder, capsys, monkeypatch
        self.chance, self.cache = random.Random(seed), folder / "cache/gpuhooks/usage"
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        for node in NODES:
            (folder / "ledger" / node).mkdir(parents=True)
        self.change_the_price()
        for _ in range(90):
            self.add_a_job()
        for _ in range(4):
            self.add_a_later_line()
        self.add_damage()

    def ask(self, question, more="--json"):
        argv = [*question.split(), *more.split(), "--config", str(self.folder / "config.yaml")]
        status = main([*argv, "--ledger", str(self.folder / "ledger")])
        out, self.said = self.capsys.readouterr()
        return _flat([status, json.loads(out)]) if out and "--json" in more else (status, out)

    def check(self, question):
        expected = self.ask(question, "--json --no-cache")
        assert len(expected) > 40
        assert self.ask(question) == _about(expected), question

    def files(self):
        return sorted(self.folder.glob("ledger/*/*"))

    def append(self, entry):
        day = ledger.file_name(entry["started_at"] + entry["duration_s"])
        with open(self.folder / "ledger" / entry["node"] / day, "a") as file:
            file.write(json.dumps(entry, separators=(",", ":")) + "\n")

    def add_a_job(self):
        chance = self.chance
        pick, job = chance.choice, chance.randrange(300)
        end = FIRST_DAY + pick([chance.uniform(0, DAYS * DAY), DAY, 2 * DAY - 2 * HOUR])
        nodes = chance.sample(NODES, pick([1, 1, 2, 3]))
        usual = {"user": f"u{job % 3}", "account": f"a{job % 2}", "attempt": pick([0, 0, 1])}
        usual |= {"name": pick(["train", "test"]), "node_count": len(nodes)}
        for node in nodes:
            gpu = gpu_of(
                node, pick([0, 1]), wasted=chance.random() / 2, watts=pick([None, 300, 450]),
                busy=chance.uniform(1, 99), mhz=chance.randrange(1500, 2000), peak_mib=job,
                name="A100" if node == "n3" else "H100",
            )  # fmt: skip
            more = {} if node == nodes[0] else {"slurm": None}
            summary = summary_of(
                job if job % 20 else f"x{job}", [gpu], end + chance.uniform(-2, 2),
                host_of(8, 3, 900, job), node=node, **usual, **more,
            )  # fmt: skip
            entry = ledger.entry_for(summary) | {"written_at": end, "profile": f"p{job % 2}"}
            if not more:
                entry |= {"qos": pick(["long", "normal"]), "suspended_s": pick([0, 0, 600])}
            entry |= pick([{}, {"host_energy_j": 1e6}, {"saved_j": 5e4}, {"incomplete": True}])
            entry["gpus"] = [entry.pop("gpus")[0] | pick([{}, {}, {"faults": [f"Xid {job}"]}])]
            if job % 7 == 0:  # as before 0.4
                entry = {k: v for k, v in entry.items() if k not in ("model", "clock", "unused_s")}
            self.append(entry)

    def add_a_later_line(self):
        lines = self.chance.choice(self.files()).read_bytes().splitlines()
        entry = self.chance.choice([e for e in map(ledger.parse, lines) if e and "node" in e])
        entry["duration_s"] += self.chance.choice([0, 60, DAY])
        self.append(entry | {"written_at": time.time(), "gpu_s": self.chance.uniform(1, 9000)})

    def add_damage(self):
        with open(self.chance.choice(self.files()), "ab") as file:
            file.write(b'{"format":1,"job_id":"9\n\xff\n{"format":1,"job_id":"7"}\n')

    def rewrite_with_the_same_size_and_time(self):
        before = (path := max(self.files(), key=lambda path: path.stat().st_size)).stat()
        path.write_bytes(path.read_bytes().replace(b'"gpu_s":3', b'"gpu_s":7'))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def remove_a_file(self):
        self.chance.choice(self.files()).unlink()

    def open_a_node_to_users(self):
        (folder := self.folder / "ledger/n3").chmod(folder.stat().st_mode ^ 0o002)

    def change_the_price(self):
        first, later = self.chance.randrange(28, 30), self.chance.randrange(3, 9)
        prices = f"{{2026-03-{first}: 0.2, 2026-03-30: 0.{later}}}"
        (self.folder / "config.yaml").write_text(
            f"version: 1\nusage: {{price_per_kwh: {prices}, co2_g_per_kwh: 200}}\n"
        )

    def change_the_time_zone(self):
        zones = {"CET-1CEST,M3.5.0,M10.5.0/3", "NPT-5:45", "PST8"} - {os.environ.get("TZ")}
        self.monkeypatch.setenv("TZ", self.chance.choice(sorted(zones)))
        time.tzset()

    def tear_the_cache(self):
        for path in sorted(self.cache.iterdir()):
            size = path.stat().st_size
            with open(path, "r+b") as file:
                file.seek(size // 4)
                self.chance.choice(
                    [file.truncate, path.unlink, file.flush, lambda: file.write(bytes(size // 4))]  # noqa: B023
                )()

    def delete_the_cache(self):
        shutil.rmtree(self.folder / "cache")


CHANGES = (
    Site.add_a_job, Site.add_a_later_line, Site.add_damage, Site.remove_a_file,
    Site.rewrite_with_the_same_size_and_time, Site.open_a_node_to_users, Site.change_the_price,
    Site.change_the_time_zone, Site.tear_the_cache,
)  # fmt: skip


def _about(answer):
    """Sums in another order differ in their last digits."""
    return {k: pytest.approx(v, 1e-9, 1e-8) if type(v) is float else v for k, v in answer.items()}


def _flat(value, path=""):
    if not isinstance(value, (dict, list)):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in _flat(item, f"{path}/{key}").items()}


@pytest.fixture
def make_site(capsys, monkeypatch):
    """Small and new days are cached too, and few of their jobs are kept as lines."""
    monkeypatch.setattr(days, "LEAST_BYTES", 0)
    monkeypatch.setattr(days, "SETTLED_S", 0)
    monkeypatch.setattr(day_sums, "FIRST_JOBS", 3)
    monkeypatch.setattr(day_sums, "MOST_LINES", 15)
    with public_folder() as folder, pytest.MonkeyPatch.context() as zone:
        yield lambda seed=0: Site(Path(folder), capsys, zone, seed)
    time.tzset()


@pytest.fixture
def site(make_site):
    return make_site()


@pytest.fixture
def one_day(site):
    for path in site.files():
        if path.name != "2026-03-28.jsonl":
            path.unlink()
    return site


@pytest.fixture
def parsed(monkeypatch):
    """The names of the ledger's files that were read."""
    names, text_of = collections.Counter(), day_files.text_of
    monkeypatch.setattr(day_files, "text_of", lambda p: names.update([Path(p).name]) or text_of(p))
    return names


def test_no_change_leaves_a_stale_answer(site):
    site.check(USUAL[0])
    for change, question in (
        (Site.add_a_later_line, USUAL[2]),
        (Site.rewrite_with_the_same_size_and_time, USUAL[6]),
        (Site.change_the_time_zone, USUAL[1]),
        (Site.change_the_price, USUAL[5]),
        (Site.tear_the_cache, USUAL[7]),
        (Site.remove_a_file, OTHERS[2]),
    ):
        change(site)
        site.check(question)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(int(os.environ.get("GPUHOOKS_CACHE_SEEDS", "1"))))
def test_any_question_after_any_change_gets_the_uncached_answer(make_site, seed):
    site, questions = make_site(seed + 1), (*USUAL, *OTHERS)
    for question in questions:
        site.check(question)
    for change in site.chance.sample([*CHANGES, Site.delete_the_cache], len(CHANGES) + 1):
        change(site)
        for question in (site.chance.choice(USUAL), site.chance.choice(questions)):
            site.check(question)
    page = f"usage {ALL} --until 2026-04-09 -n 3"
    assert site.ask(page, "--html -") == site.ask(page, "--html - --no-cache")


def test_other_questions_parse_only_today_and_load_few_lines(one_day, parsed, monkeypatch):
    site, loaded, keep_latest = one_day, [], Records.keep_latest
    site.check(f"node {ALL}")
    site.ask(USUAL[0])
    made = set(site.cache.iterdir())
    site.append(ledger.entry_for(summary_of(5000, [gpu_of("n1", 0)])))
    for job in range(1000, 1200):
        site.append(ledger.entry_for(summary_of(job, [gpu_of("n1", 0)], FIRST_DAY - DAY + job)))
    site.ask(f"node {ALL}"), site.ask(USUAL[0])
    earlier, made = made, set(site.cache.iterdir())
    assert earlier < made

    def counted(records):
        loaded.extend(records.query("SELECT count(*) FROM records")[0])
        keep_latest(records)

    monkeypatch.setattr(Records, "keep_latest", counted)
    parsed.clear()
    for question in (*USUAL[1:3], f"node {ALL}"):
        site.ask(question)
    assert list(parsed.values()) == [3]
    assert len(loaded) == 3
    assert max(loaded) < 100
    assert set(site.cache.iterdir()) == made


def test_another_version_makes_its_own_and_old_files_go(one_day, parsed, monkeypatch):
    one_day.ask(USUAL[0])
    before = set(one_day.cache.iterdir())
    for name in (f"{'0' * 32}-{'0' * 32}-1-1.parquet", "notes.txt"):
        (one_day.cache / name).touch()
        os.utime(one_day.cache / name, (0, 0))
    monkeypatch.setattr(gpuhooks, "__version__", "9.9")
    monkeypatch.setattr(cache, "_code", cache._code.__wrapped__)
    one_day.ask(USUAL[0])
    assert list(parsed.values()) == [2 * len(NODES)]
    after = set(one_day.cache.iterdir())
    assert (len(after), after & before) == (len(before) + 1, set())
    assert one_day.cache / "notes.txt" in after


@pytest.mark.parametrize(("name", "value"), [("SETTLED_S", 600), ("LEAST_BYTES", 2**20)])
def test_a_day_that_is_small_or_has_just_changed_is_not_cached(one_day, monkeypatch, name, value):
    monkeypatch.setattr(days, name, value)
    assert one_day.ask(USUAL[0])["/0"] == 0
    assert not (one_day.folder / "cache").exists()


def test_a_newer_format_is_refused_also_from_the_cache(one_day):
    with open(one_day.files()[0], "a") as file:
        file.write('{"format":2}\n')
    for _ in range(2):
        assert one_day.ask(USUAL[0]) == (1, "")
        assert "need a newer gpuhooks" in one_day.said


@pytest.mark.root
def test_a_cache_shows_nothing_that_its_owner_can_no_longer_read(one_day):
    site, nobody = one_day, pwd.getpwnam("nobody")
    expected = site.ask(USUAL[0])  # as root, who can import all that it takes
    for path in (site.folder / "cache", *site.folder.glob("cache/**/*")):
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    assert {path.stat().st_mode & 0o777 for path in site.cache.iterdir()} == {0o600}
    site.cache.chmod(0o500)
    site.add_damage()
    with being("nobody"):
        answer = site.ask(USUAL[0])
    assert answer == _about(expected | {"/1/damaged_lines": answer["/1/damaged_lines"]})
    assert site.said.count("can't keep a cache") == 1
    site.cache.chmod(0o700)
    site.files()[0].chmod(0o640)
    os.chown(site.files()[0], 0, nobody.pw_gid)
    with being("nobody"):
        assert site.ask(USUAL[0]) == _about(answer)
        os.setresuid(0, 0, 0)
        os.setresgid(1, 1, 0)  # it leaves the group, and no file changes
        os.setresuid(nobody.pw_uid, nobody.pw_uid, 0)
        assert site.ask(USUAL[0]) == (1, "")
    assert "the ledger is for root" in site.said


@pytest.mark.root
def test_root_uses_no_cache_that_a_user_could_write(one_day, parsed):
    site = one_day
    site.ask(USUAL[0])
    for path, owner, mode in (
        (site.cache, 1, 0o700),
        (site.cache, 0, 0o750),
        (site.folder / "cache", 1, 0o755),
        (site.folder / "cache", 0, 0o777),
    ):
        os.chown(path, owner, 0), path.chmod(mode), parsed.clear()
        assert site.ask(USUAL[0])["/0"] == 0
        assert "can't keep a cache" in site.said
        assert list(parsed.values()) == [len(NODES)]
        os.chown(path, 0, 0), path.chmod(0o700), parsed.clear()
    for path in site.cache.iterdir():
        os.chown(path, 1, 0)
    site.ask(USUAL[0])
    assert list(parsed.values()) == [len(NODES)]
    assert {path.stat().st_uid for path in site.cache.iterdir()} == {0}


def test_a_full_disk_costs_one_warning_and_leaves_no_part_of_a_file(one_day, monkeypatch):
    def fill(source, target):
        target.write(source.read(100))
        with open("/dev/full", "wb", buffering=0) as full:
            full.write(b"more")

    monkeypatch.setattr(shutil, "copyfileobj", fill)
    one_day.check(USUAL[0])
    assert one_day.said.count("No space left") == 1
    assert list(one_day.cache.iterdir()) == []


@pytest.mark.long
def test_commands_at_once_agree_while_the_cache_is_being_deleted(site):
    code = (
        "import sys; from gpuhooks.analysis.usage import days; from gpuhooks.cli.main import main;"
        "days.LEAST_BYTES = days.SETTLED_S = 0; sys.exit(main(sys.argv[1:]))"
    )
    more = ["--json", "--ledger", site.folder / "ledger", "--config", site.folder / "config.yaml"]
    questions = (USUAL[0], USUAL[0], USUAL[6], USUAL[7])
    commands = [
        subprocess.Popen([sys.executable, "-c", code, *q.split(), *more], stdout=subprocess.PIPE)
        for q in questions
    ]
    while commands[0].poll() is None:
        for path in sorted(site.cache.glob("*"))[::3]:
            path.unlink(missing_ok=True)
        time.sleep(0.3)
    for question, command in zip(questions, commands):
        answer = _flat([0, json.loads(command.communicate()[0])])
        assert answer == _about(site.ask(question, "--json --no-cache"))
        site.check(question)
