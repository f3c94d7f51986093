"""gpuhooks report --html, read as a browser would parse it."""

import re
from html.parser import HTMLParser

import pytest

from gpuhooks.analysis.report.html.charts import HEIGHT, WIDTH
from gpuhooks.cli.main import main
from support.records import write_record
from support.synthetic import START, write_node, write_phases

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

    def stretches(self, name):
        """The points of the power chart's line for a GPU, or for the median."""
        path = next(a for a, b in zip(self.tags, self.tags[1:]) if "d" in a and b["text"] == name)
        parts = path["d"].split("M")[1:]
        return [[tuple(map(float, point.split(","))) for point in part.split()] for part in parts]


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
    assert [tag["text"] for tag in one.tags if tag["tag"] == "h2"][:5] == [
        "Findings", "Over time", "GPU by GPU", "Phases and metrics", "Processes",
    ]  # fmt: skip
    assert "5_1" in array.texts


@pytest.mark.parametrize("rows", [True, False], ids=["samples", "totals"])
def test_lines_and_phases_are_where_they_happened(spool, page, rows):
    both = {"nodelist": "n[1-2]", "node_count": 2, "rows": rows}
    write_phases(write_node(spool, 7, "n1", 100, **both), 100)
    write_node(spool, 7, "n2", 50, start=START + 50, **both)
    found = page(7)
    (whole,), (joined,) = found.stretches("n1:0"), found.stretches("n2:0")
    assert (whole[0][0], joined[0][0], joined[-1][0]) == (0, WIDTH / 2, WIDTH)
    watts = {x: 800 * (1 - y / HEIGHT) for x, y in whole}
    assert all(abs(w - 110) < 1 for x, w in watts.items() if not 100 <= x <= 900)
    assert all(579 < w < 621 for x, w in watts.items() if 100 < x < 900)
    bars = [(float(tag["x"]), float(tag["width"])) for tag in found.tags if tag["tag"] == "rect"]
    assert bars == [(0, 100), (100, 800), (900, 100)]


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
    assert len(found.having("line")) == 4 * 2  # the median and that one


def test_a_record_with_nothing_measured_has_a_page(spool, page):
    write_record(spool, 7, duration_s=0.0, refusals=["no such clock"])
    found = page(7)
    assert found.texts.count("not measured") == 4
    assert "no such clock" in found.texts
