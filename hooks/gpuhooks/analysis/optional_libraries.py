"""The libraries of the `analysis` extra, which compute nodes do without."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gpuhooks.system.errors import Failure


@contextlib.contextmanager
def needed_for(what: str) -> Iterator[None]:
    """Put this around their imports."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Failure(
            f"{what} needs {error.name}: install the package slurm-gpu-hooks-analysis, "
            "or run pip install '.[analysis]' in the source folder"
        ) from None
