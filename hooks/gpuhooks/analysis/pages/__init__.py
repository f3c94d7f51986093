"""What the HTML pages share. Each is one file, with no script and nothing to fetch."""

from __future__ import annotations

import os

from gpuhooks import __version__
from gpuhooks.analysis.optional_libraries import needed_for
from gpuhooks.system.text import printable

MAX_ROWS = 4096  # This keeps a page's size in bounds. A table says what it leaves out.


def render(folder: str, template: str, **values: object) -> str:
    with needed_for("--html"):
        import jinja2

    def shown(value: object) -> object:
        return "-" if value is None else value

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, os.path.dirname(__file__)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=shown,
    )
    environment.filters["text"] = lambda value: printable(str(shown(value)), 600)
    environment.globals.update(version=__version__, MAX_ROWS=MAX_ROWS)
    return environment.get_template(template).render(values)
