"""gpuhooks report --html, read as a browser would parse it."""

import os
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from gpuhooks.analysis.report.html.charts import HEIGHT, WIDTH
from gpuhooks.cli.main import main
from gpuhooks.records import marks, store
from gpuhooks.records.gpu_totals import Limit
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.system import files
from support.records import write_record
from support.shapes import Shape, Stage, as_of_0_1, play
from support.synthetic import START, host_totals, write_node, write_phases

HOSTILE = '"><script>x()</script><img src=//x onerror=x()>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.texts = html, [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append({"tag": tag, "text": "", **dict(attributes)})

    def handle_data(self, text):
        if text.strip():
            self.texts.append(text.strip())
            self.tags[-1]["text"] = self.tags[-1]["text"] or text.strip()

    def having(self, name):
        return [tag for tag in self.tags if name in tag.get("class", "").split()]

    def chart(self, title):
        charts = re.findall("<figure>.*?</figure>", self.html, re.DOTALL)
        return Page(next(chart for chart in charts if f"<b>{title}" in chart))

    def paths(self, kind="line"):
        """By their names."""
        pairs = zip(self.tags, self.tags[1:])
        return {b["text"]: a["d"] for a, b in pairs if a in self.having(kind) and "d" in a}

    def stretches(self, name, chart="Power"):
        parts = self.chart(chart).paths()[name].split("M")[1:]
        return [[tuple(map(float, point.split(","))) for point in part.split()] for part in parts]

    def shaded(self):
        """Each stretch has its left, its right and its depth."""
        return sorted(
            (float(left), float(right), float(tag["fill-opacity"]))
            for tag in self.chart("Power").having("quiet")
            for left, right in re.findall(r"M([\d.]+),0H([\d.]+)", tag["d"])
        )


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "root/var/spool/gpuhooks"


@pytest.fixture
def page(tmp_path):
    def page(job):
        assert main(["report", str(job), "--html", f"{tmp_path}/page.html"]) == 0
        return Page((tmp_path / "page.html").read_text("utf-8"))

    return page


def test_it_stands_alone_and_a_jobs_words_stay_text(spool, page):
    ids = {"array_job_id": "5", "array_task_id": "1"}
    words = {"name": HOSTILE, "processes": [HOSTILE + "\x1b"], "notices": [HOSTILE], **ids}
    write_phases(write_node(spool, 7, '"><b x=', **words), 20, ("a", HOSTILE, "b"))
    one, array = page(7), page(5)
    for found in (one, array):
        names = {name for tag in found.tags for name in (tag["tag"], *tag)}
        assert not names & {"script", "img", "link", "src", "href", "onerror"}
        assert not any(tag["tag"] == "b" and "x" in tag for tag in found.tags)
        assert not re.search(r"url\(|@import|\x1b", found.html)
        assert "simulated GPUs" in found.texts
    assert {HOSTILE, HOSTILE + "\\x1b", f"Notice: {HOSTILE}"} <= set(one.texts)
    assert [tag["text"] for tag in one.tags if tag["tag"] == "h2"][-6:] == [
        "Over time", "GPU by GPU", "Phases and metrics", "Processes", "GPUs", "Settings",
    ]  # fmt: skip
    assert "5_1" in array.texts


@pytest.mark.parametrize("rows", [True, False], ids=["samples", "totals"])
def test_lines_and_phases_are_where_they_happened(spool, page, rows):
    both = {"nodelist": "n[1-2]", "node_count": 2, "rows": rows}
    write_phases(write_node(spool, 7, "n1", 100, 1, **both), 100)
    write_node(spool, 7, "n2", 50, 1, start=START + 50, **both)
    found = page(7)
    (whole,), (joined,) = found.stretches("n1:0"), found.stretches("n2:0")
    assert (whole[0][0], joined[0][0], joined[-1][0]) == (0, WIDTH / 2, WIDTH)
    watts = {x: 800 * (1 - y / HEIGHT) for x, y in whole}
    assert all(abs(w - 110) < 1 for x, w in watts.items() if not 100 <= x <= 900)
    assert all(579 < w < 621 for x, w in watts.items() if 100 < x < 900)
    assert {tag["title"]: tag["style"] for tag in found.tags if "top:" in tag.get("style", "")} == {
        "load": "top:0px;left:0.0%;width:10.0%",
        "solve": "top:0px;left:10.0%;width:80.0%",
        "write": "top:0px;left:90.0%;width:10.0%",
    }


def test_a_gap_breaks_the_line(spool, page):
    path = write_node(spool, 7, "n1", 100, 1, state="running") / "samples.csv"
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:22] + lines[23:42] + lines[62:]))  # one sample, then twenty
    assert [(s[0][0], s[-1][0]) for s in page(7).stretches("n1:0")] == [(0, 400), (600, 1000)]


def test_among_many_gpus_the_straggler_stands_out(spool, page):
    for number in range(1, 13):
        slow, many = 2 if number == 7 else None, {"nodelist": "n[1-12]", "node_count": 12}
        write_node(spool, 7, f"n{number}", 48 * 3600, 4, rows=False, slow=slow, **many)
    found = page(7)
    assert [tag["id"] for tag in found.tags if "checked" in tag] == ["map1"]  # the clocks
    assert {tag["title"] for tag in found.having("s-4") if "title" in tag} == {"n7:2"}
    assert {tag["title"] for tag in found.having("marked") if "title" in tag} == {"n7:2"}
    assert list(found.chart("SM clock").paths()) == ["median", "n7:2 (straggler)"]
    assert "lowest to highest of 12 nodes" in found.chart("CPUs").texts


def test_a_record_with_nothing_measured_has_a_page(spool, page):
    write_record(spool, 7, duration_s=0.0, refusals=["no such clock"])
    found = page(7)
    assert not found.having("plot") + found.having("bar") + found.having("fine")
    assert "no such clock" in found.texts


def save(summary, folder):
    store.save(str(folder), summary, files.Readers(os.getuid()))


@pytest.fixture
def played(spool, tmp_path):
    """Job 7, as the real sampler records it."""

    def played(shape):
        (node := tmp_path / "node").mkdir()
        summary = play(shape, node)
        shutil.copytree(node / "spool", spool)
        save(summary, folder := next(spool.rglob("summary.json")).parent)
        return summary, folder

    return played


def test_it_opens_with_what_the_text_report_says(spool, page, capsys):
    facts = SlurmFacts(state="COMPLETED", elapsed_s=900, suspended_s=0, time_limit_s=9000)
    write_node(spool, 7, "n1", 900, 1, rows=False, slurm=facts)
    found = page(7)
    assert main(["report", "7"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    shown = [tag["text"] for name in ("figure", "detail") for tag in found.having(name)]
    assert shown[:5] == ["75 %", "74 %", "9 %", "12 %", "10 %"]
    shown += [tag["text"] for tag in found.tags if tag["tag"] == "dd" or "#SBATCH" in tag["text"]]
    assert "#SBATCH --time=00:25:00" in shown
    assert [words for words in shown if words not in text] == []
    assert '<i style="width:10.0%">' in found.html


@pytest.mark.parametrize("kind", ["samples", "totals", "0.1"])
def test_a_job_that_works_ten_seconds_in_sixty_is_shaded_and_has_no_all_clear(played, page, kind):
    summary, folder = played(Shape([Stage(10, 95, cpus=2), Stage(50)] * 3, 5))
    if kind == "0.1":
        save(as_of_0_1(summary), folder)
    if kind == "totals":
        next(folder.glob("samples.csv*")).unlink()
    found = page(7)
    assert not found.having("fine")
    shaded = found.shaded()
    assert sum((b - a) * depth for a, b, depth in shaded) / WIDTH == pytest.approx(0.82, abs=0.02)
    (line,) = found.stretches("n1:0", "GPU use")
    assert {y for x, y in line if any(a < x < b for a, b, _ in shaded)} == {HEIGHT}


def test_work_that_shows_no_utilisation_is_not_shaded(played, page):
    played(Shape([Stage(100, 0, more={"video_util": 90}), Stage(100)], 10))
    assert page(7).shaded() == [(pytest.approx(500, abs=50), WIDTH, 1)]


def test_only_a_well_used_job_has_an_all_clear(spool, played, page):
    summary, folder = played(Shape([Stage(600, 95, cpus=4, busiest=1)], 60))
    assert page(7).having("fine")
    summary.state = "running"
    save(summary, folder)
    assert not page(7).having("fine")
    shutil.copytree(Path(__file__).parents[2] / "data/format-1/spool", spool, dirs_exist_ok=True)
    brief = page(4242)  # It did nothing, for too short a time to get a finding.
    assert not brief.having("finding")
    assert [tag["text"] for tag in brief.having("figure")][2:] == ["unknown", "unknown"]
    assert "not measured" in brief.chart("CPUs").texts


def test_limits_are_drawn_where_and_when_they_held(spool, page):
    folder = write_node(spool, 7, "n1", 100, 1, host=host_totals(100, lambda part: 5))
    summary = store.load(str(folder))
    next(iter(summary.totals.gpus.values())).limits = [Limit(0, 700), Limit(25, 400)]
    save(summary, folder)
    found = page(7)
    assert found.chart("Power").paths("limit") == {"cap 400 to 700 W": "M0,12.5H250V50H1000"}
    assert found.chart("GPU memory").paths("limit") == {"capacity 79.6 GiB": "M0,0.4H1000"}
    assert found.chart("CPUs").paths("limit") == {"given 16": "M0,20H1000"}
    assert found.chart("Host memory").paths("limit") == {"limit 250 GiB": "M0,16.7H1000"}
    assert {y for _, y in found.stretches("n1", "CPUs")[0]} == {75}
    assert {y for _, y in found.stretches("n1", "Host memory")[0]} == {90.2}


def test_lines_that_coincide_are_one_line_that_names_them_all(spool, page):
    write_node(spool, 7, "n1", 100, 8)
    assert list(page(7).chart("Power").paths()) == ["all 8 GPUs alike"]
    both = {"nodelist": "n[1-2]", "node_count": 2}
    write_node(spool, 8, "n1", 100, **both)
    write_node(spool, 8, "n2", 50, host=None, **both)
    found = page(8)
    assert list(found.chart("Power").paths()) == ["n1:0,1 alike", "n2:0,1 alike"]
    dots = [re.findall(r"M([\d.]+)", tag["d"]) for tag in found.chart("Power").having("dots")]
    assert len({*dots[0], *dots[1]}) == 8
    assert "only 1 of 2 nodes" in found.chart("CPUs").html


def test_fifty_phases_share_a_lane_and_each_has_its_number(spool, page):
    folder = write_node(spool, 7, "n1", 100, 1)
    found = [
        marks.Mark(marks.FORMAT, kind, 2 * at + after_s, name=f"epoch-{at}")
        for at in range(50)
        for kind, after_s in ((marks.START, 0), (marks.STOP, 2))
    ]
    marks.append(str(folder), found, files.Readers(os.getuid()))
    found = page(7)
    assert [tag["style"] for tag in found.having("lanes")] == ["height:22px"]
    assert [tag["text"] for tag in found.having("number")] == [str(n) for n in range(1, 51)]
    assert len(found.having("when")) == 50
    assert not found.having("edge")


def test_an_arrays_bars_are_means_of_the_runs_that_were_measured(spool, page):
    for task, cpus in enumerate((2, 6, None)):
        host = cpus and host_totals(100, lambda part, cpus=cpus: cpus)
        ids = {"array_job_id": "5", "array_task_id": str(task)}
        write_node(spool, 7 + task, "n1", 100, 1, rows=False, host=host, **ids)
    found = page(5)
    assert found.having("figure")[2]["text"] == "25 %"
    assert found.having("detail")[2]["text"] == "mean of only 2 of 3 runs, each 12 to 38 %"
