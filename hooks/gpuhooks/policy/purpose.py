"""How a command meets a config that the hooks do not use. Only a command that asks loads one."""

from __future__ import annotations

import enum
import os

TYPE_CHECKING = False  # importing typing would cost every command some milliseconds
if TYPE_CHECKING:
    from collections.abc import Callable

    from gpuhooks.policy.config import Config
    from gpuhooks.system.layout import Layout


class Purpose(enum.Enum):
    """What a command wants the config for, which says how it meets a file that is not in use."""

    REMOVING = enum.auto()  # any fault stops it: the file names the folder that root removes from
    DECIDING = enum.auto()  # it says or does what a hook would
    READING = enum.auto()  # it needs only places and names, but right ones
    CARRYING_ON = enum.auto()  # it must work on a node whose config is broken


def config_for(
    purpose: Purpose,
    layout: Layout,
    slurm_conf: str,
    named: str | None,
    warn: Callable[[str], None],
) -> Config:
    """What the hooks go by. Where a command can't know that, it warns or stops."""
    from gpuhooks.policy import loader
    from gpuhooks.policy.trust import Untrusted
    from gpuhooks.system.errors import InputError

    loaded = loader.load(layout, slurm_conf, named)
    if (error := loaded.error) is None:
        return loaded.config
    if isinstance(error, Untrusted) and purpose is not Purpose.REMOVING:
        sites = loader.find_config(slurm_conf)
        path = named or sites or ""
        if loaded.config.path == path:
            warn(str(loaded.problem))
            return loaded.config
        unused = Untrusted(f"{error}; the hooks do not use such a file")
        is_draft = sites is None or os.path.realpath(path) != os.path.realpath(sites)
        if purpose is Purpose.DECIDING and not is_draft:
            raise unused
        try:
            as_written = loader.load_untrusted(path)
        except InputError as mistake:
            error = mistake
        else:
            warn(str(unused))
            return as_written
    if purpose is not Purpose.CARRYING_ON:
        raise error
    warn(str(error))
    return loaded.config
