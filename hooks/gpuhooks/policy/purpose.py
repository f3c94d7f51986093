"""Apart from the loader, so that a command can name its purpose without loading any config."""

import enum


class Purpose(enum.Enum):
    """What a command wants the config for, which says how it meets a file that is not in use."""

    REMOVING = enum.auto()  # any fault stops it: the file names the folder that root removes from
    DECIDING = enum.auto()  # it says or does what a hook would
    READING = enum.auto()  # it needs only places and names, but right ones
    CARRYING_ON = enum.auto()  # it must work on a node whose config is broken
