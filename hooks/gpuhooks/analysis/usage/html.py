"""The overview of `gpuhooks usage` as one HTML page."""

from __future__ import annotations

from html import escape

from gpuhooks.analysis.usage import sums_page
from gpuhooks.analysis.usage.overview import Overview


def usage_html(overview: Overview) -> str:
    reports = filter(None, [overview.asked, overview.over_time, *overview.by.values()])
    pages = ("\n".join(sums_page.page(report)) for report in reports)
    body = "\n".join(f"<pre>{escape(page)}</pre>" for page in pages)
    return f'<!doctype html>\n<meta charset="utf-8">\n<title>GPU usage</title>\n{body}\n'
