"""`enable --archive`: the shared folders."""

from __future__ import annotations

import os
import stat

from gpuhooks.admin.doctor.access import closed_to_users, nearest_existing
from gpuhooks.admin.enable.plan import Change, Plan, read
from gpuhooks.policy import loader
from gpuhooks.records import ledger_folders, places, store
from gpuhooks.system import files
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import InputError

_ANSWER_S = 10.0


def set_up(plan: Plan, archive: str, config: str) -> None:
    old = read(config)
    ledger = None if old is None else loader.load_untrusted(config).paths.ledger
    if not archive.isprintable():
        raise InputError(f"the config can't name {archive!r}")
    look = Call(lambda: _folders(archive, ledger))
    plan.changes += look.result(Deadline(_ANSWER_S), archive)
    if closed := closed_to_users(os.path.dirname(archive)):
        plan.notes.append(f"users can't reach {archive}: chmod o+x {closed}")


def _folders(archive: str, named_ledger: str | None) -> list[Change]:
    os.statvfs(nearest_existing(os.path.dirname(archive)))
    ledger = ledger_folders.shared_folder(archive, named_ledger) or ""
    modes = {archive: _archive_mode(archive), ledger: _ledger_mode(ledger)}
    return [_change(path, mode) for path, mode in modes.items() if mode is not None]


def _archive_mode(archive: str) -> int | None:
    """None if it can stay as it is. Each user makes a folder there, and can't touch another's."""
    if not os.path.lexists(archive):
        return 0o1777
    if not os.path.isdir(archive):
        raise InputError(f"{archive} is not a folder")
    mode = stat.S_IMODE(os.stat(archive).st_mode)
    if mode & 0o1777 == 0o1777:
        return None
    names = set(os.listdir(archive)) - {"lost+found"}
    if names and not mode & stat.S_IWOTH:
        users = {name for name in names if store.uid_of(name) is not None}
        if others := sorted(n for n in names - users if places.stands_for(n) != "ledger"):
            raise InputError(
                f"{archive} holds other things, such as {others[0]}, and an archive is open to "
                f"every user: name a folder of its own, such as {os.path.join(archive, 'gpuhooks')}"
            )
        if users:  # the site makes each user's folder itself
            return None
    return mode | 0o1777


def _ledger_mode(ledger: str) -> int | None:
    """If a user has taken its name, the nodes write to a stand-in."""
    if (status := places.status_of(ledger)) is None:
        return 0o755
    mode = stat.S_IMODE(status.st_mode)
    is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    return mode & ~0o022 if is_ours and mode & 0o022 and not mode & stat.S_ISVTX else None


def _change(path: str, mode: int) -> Change:
    is_new = not os.path.lexists(path)

    def do() -> None:
        files.make_folder(path)
        # Not through a link that a user has put in the open archive meanwhile.
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | (os.O_NOFOLLOW if is_new else 0))
        try:
            os.fchmod(fd, mode | os.fstat(fd).st_mode & stat.S_ISGID)
        finally:
            os.close(fd)

    what = f"make {path}, with mode {mode:o}" if is_new else f"give {path} the mode {mode:o}"
    return Change(what, do)
