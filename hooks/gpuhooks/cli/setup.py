"""gpuhooks setup"""

from __future__ import annotations

import argparse
import os
import sys

from gpuhooks.admin import launchers
from gpuhooks.admin.doctor.access import closed_to_users
from gpuhooks.cli import common
from gpuhooks.policy.trust import check_trusted
from gpuhooks.system import files, systemd
from gpuhooks.system.errors import InputError

HELP = "write the four launchers into a folder, and print the lines for slurm.conf"
EXAMPLE = """\
gpuhooks setup /opt/gpuhooks/hooks
gpuhooks setup /opt/gpuhooks/hooks --chain-prolog /etc/slurm/prolog.sh"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=_folder, help="where the launchers go")
    for name, key in launchers.SLURM_KEYS.items():
        parser.add_argument(
            f"--chain-{name}",
            metavar="PATH",
            type=os.path.abspath,
            help=f"also run the site's own {key}",
        )
    parser.add_argument(
        "--python",
        metavar="PATH",
        type=os.path.abspath,
        default=os.path.realpath(sys.executable),
        help="the interpreter for the hooks, which every user must be able to run",
    )
    parser.add_argument("--json", action="store_true", help="print the lines as JSON")


def _folder(path: str) -> str:
    if not path or (os.path.exists(path) and not os.path.isdir(path)):
        raise argparse.ArgumentTypeError(f"'{path}' is not a folder")
    return os.path.abspath(path)


def run(args: argparse.Namespace) -> int:
    if any(char.isspace() or char in "#*?[\\" for char in args.folder):
        raise InputError(f"slurm.conf can't name {args.folder!r}: leave out blanks and # * ? [ \\")
    if (
        os.path.exists(f"{args.folder}/sampler")
        and os.path.realpath(args.folder) == systemd.LAUNCHERS
    ):
        raise InputError(
            f"{args.folder} is the RPM's, and an upgrade would undo any change there: use the "
            "lines in /usr/share/gpuhooks/slurm.conf, or name another folder"
        )
    _need_program(args.python)
    config = common.named_config(args)
    texts = {}
    for name in launchers.SLURM_KEYS:
        path = os.path.join(args.folder, name)
        chained = getattr(args, f"chain_{name}".replace("-", "_"))
        earlier = launchers.settings_of(path)
        if os.path.lexists(path) and earlier is None:
            raise InputError(f"{path} is not ours: move it, and name it with --chain-{name}")
        if chained:
            _need_program(chained)
            if launchers.settings_of(chained) is not None:
                raise InputError(f"{chained} is one of our launchers: the hook would run twice")
        elif earlier and earlier.chained:
            common.warn(f"{path} no longer runs {earlier.chained}; --chain-{name} would keep it")
        texts[path] = launchers.launcher(name, args.python, args.root, config, chained)

    os.umask(0o022)
    files.make_folder(args.folder)
    for path, text in texts.items():
        files.write(path, text, mode=0o755)
    lines = {key: os.path.join(args.folder, name) for name, key in launchers.SLURM_KEYS.items()}
    lines["PrologFlags"] = "Alloc,DeferBatch"
    if args.json:
        common.print_json(lines)
    else:
        common.print_lines(f"{key}={value}" for key, value in lines.items())
    for path in (args.folder, args.python, os.path.dirname(launchers.__file__)):
        if closed := closed_to_users(path):
            common.warn(f"tasks run as their users, who can't reach {path}: {closed} is closed")
        try:
            check_trusted(path)
        except InputError as error:
            common.warn(f"the hooks run as root, but {error}")
    return 0


def _need_program(path: str) -> None:
    if not (os.path.isfile(path) and os.access(path, os.X_OK)):
        raise InputError(f"{path} is not an executable file")
