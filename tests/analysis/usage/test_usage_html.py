"""gpuhooks usage --html"""

import html
import re

import pytest

from support.ledgers import gpu_of, host_of

HOSTILE = '"><script>x()</script><img/src=//x>'


@pytest.fixture
def page(cli):
    return lambda options="": cli(f"usage --html - {options}")


def texts(page):
    return [html.unescape(text.strip()) for text in re.split("<[^>]*>", page) if text.strip()]


def section(page, title):
    return texts(next(part for part in page.split("<section>") if part.startswith(f"<h2>{title}")))


def test_the_totals_the_days_and_the_tables_agree_with_the_ledger(close, page):
    host = host_of(8, 2, 1000, 500)
    close(1, [gpu_of("n1", at, busy=100) for at in range(3)], days_ago=4, user="ada", host=host)
    close(2, [gpu_of("n1", 0, measured=0.5, busy=20)], days_ago=1, user="bob", host=host)
    found = page("--since 6d")
    tiles = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", found))
    assert tiles["Jobs"] == "2"
    assert (tiles["GPU-hours"], tiles["Unused GPU-hours (11 %)"]) == ("4.00", "0.400")
    assert (tiles["kWh"], tiles["Cost EUR"], tiles["CO2 kg"]) == ("2.00", "0.500", "0.400")
    assert re.findall('class="figure[^>]*>(.*?)<', found)[1:] == ["unknown", "25 %", "50 %"]
    assert "12 % of the GPU-hours were not measured" in found
    days = re.findall("<div title=.*?</div>", found.split("<figure>")[1])
    heights = [[*map(float, re.findall(r"height:([\d.]+)", day))] for day in days]
    assert len(days) >= 6  # Days with no job keep their places.
    assert list(filter(None, heights)) == [[100, 0, 0], [3.3, 13.3, 16.7]]
    assert [t for t in section(found, "Users") if t in ("ada", "bob")] == ["bob", "ada"]
    assert "<h2>By month" in page("--since 400d")


def test_it_stands_alone_and_names_stay_text(close, page):
    words = dict.fromkeys(("user", "name", "account", "partition"), HOSTILE)
    close(1, [gpu_of("n1", 0, name=HOSTILE)], simulated=True, **words)
    found = page(f"--by name --user {HOSTILE},\x1b")
    assert not re.search(r"<script|<img|<link|href=|url\(|@import|\x1b", found)
    assert HOSTILE in section(found, "By name")
    assert {f"Only user {HOSTILE}, \\x1b", "simulated GPUs"} <= {*texts(found)}


def test_a_period_with_no_job_says_so_and_shows_no_figure(close, page):
    close(1, [gpu_of("n1", 0)], days_ago=20)
    found = page("--since 2d")
    assert "The ledger has no job that ended from" in found
    assert "<table" not in found
