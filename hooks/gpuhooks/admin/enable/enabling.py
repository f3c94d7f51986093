"""The plan of `gpuhooks enable`."""

from __future__ import annotations

import glob
import os
import sys
from dataclasses import dataclass

from gpuhooks.admin import containers, launchers, setup
from gpuhooks.admin.conf_edit import hook_lines
from gpuhooks.admin.conf_edit.draft import Draft
from gpuhooks.admin.doctor.access import closed_to_users
from gpuhooks.admin.doctor.containers import why_no_task_prolog
from gpuhooks.admin.doctor.result import OK
from gpuhooks.admin.doctor.slurm import check_flags, plugin_paths, slurm_release
from gpuhooks.admin.enable import archive, units
from gpuhooks.admin.enable import config as keys
from gpuhooks.admin.enable.plan import Plan
from gpuhooks.admin.launchers import SLURM_KEYS, Written, settings_of
from gpuhooks.policy import loader
from gpuhooks.slurm.conf import read_slurm_conf
from gpuhooks.system import spawn, systemd
from gpuhooks.system.errors import InputError
from gpuhooks.system.layout import Layout

_OLDEST = "22.05"  # before it, DeferBatch would stop every daemon


@dataclass(frozen=True)
class Place:
    slurm_conf: str
    layout: Layout
    config: str | None  # as named on the command line


@dataclass(frozen=True)
class Opened:
    """slurm.conf as it would be without us, and how it named us."""

    draft: Draft
    named: dict[str, str]  # the launchers that `enable` had put in, by their names
    earlier: dict[str, Written]  # all that it named and this node has, by their paths
    config: str | None  # as they or the command line name it


def open_conf(place: Place, plan: Plan) -> Opened:
    draft = Draft(place.slurm_conf, slurm_release(read_slurm_conf(place.slurm_conf)))
    named = hook_lines.undo_marks(draft)
    paths = [*named.values(), *hook_lines.undo_by_hand(draft, plan.notes.append)]
    earlier = {path: written for path in paths if (written := settings_of(path))}
    for path, written in earlier.items():
        if written.root != place.layout.root:
            raise InputError(f"{path} keeps its state under {written.root}: add --root with that")
    configs = (place.config, *(written.config for written in earlier.values()))
    return Opened(draft, named, earlier, next(filter(None, configs), None))


def edit_conf(draft: Draft, plan: Plan) -> None:
    edited = [file for file, text in draft.texts.items() if text != draft.on_disk.get(file, text)]
    if draft.is_a_copy and edited:
        plan.notes.append(
            f"{draft.path} is a configless node's copy, and is left alone: run this on every "
            "node, and then on the controller"
        )
        return
    for file in edited:
        plan.edit(file, draft.on_disk[file], draft.texts[file])
        plan.reconfigure = True


def plan_enable(
    place: Place, hooks_dir: str | None, archive_dir: str | None, offer_sacct: bool
) -> Plan:
    """All that slurm.conf will name is put in place before it is edited."""
    plan, root = Plan(), place.layout.root
    opened = open_conf(place, plan)
    draft = opened.draft
    if draft.release and draft.release < _OLDEST:
        raise InputError(f"this is Slurm {draft.release}, and the hooks need {_OLDEST} or later")
    before = next(map(os.path.dirname, opened.named.values()), None)
    folder = hooks_dir or before or _default_folder(draft, root)
    _check_folder(folder, place, plan)

    home = os.path.join(root, "etc/slurm") if draft.is_a_copy else os.path.dirname(draft.path)
    config = opened.config or loader.find_config(draft.path) or f"{home}/gpuhooks.yaml"
    if archive_dir:
        archive.set_up(plan, archive_dir, config)
    keys.put_in(plan, config, archive_dir, read_slurm_conf(draft.path) if offer_sacct else None)
    in_tasks = []
    for name in SLURM_KEYS:
        if name == "task-prolog" and _must_do_without_task_prolog(draft, plan):
            continue
        path, chained = _put_hook(opened, name, folder, plan)
        why = f", which also runs {', '.join(chained)}" if chained else ""
        plan.write(path, _launcher(opened, name, chained, root), 0o755, why)
        if name == "task-prolog":  # the TaskEpilog runs on the host
            packaged = [f"{systemd.LAUNCHERS}/{name}"] if _is_thin(opened, root) else []
            in_tasks += [path, *chained, *packaged]
    hook_lines.put_flags(draft)
    for path, text in containers.wanted_files(root, in_tasks).items():
        plan.remove(path) if text is None else plan.write(path, text, why=", for containers")
    edit_conf(draft, plan)
    units.turn_on(plan, root, draft.path)
    for path in glob.glob(Layout(glob.escape(root), "*").disabled):
        plan.remove(path)

    loaded = loader.load(place.layout, draft.path, opened.config)
    in_use = loaded.config
    plan.notes += filter(None, [loaded.problem])
    for result in check_flags(draft.conf(), in_use.deadline_s, in_use.may_enforce):
        if result.level != OK:
            plan.notes.append(f"{result.message}: {result.fix}")
    if plan.reconfigure:
        plan.next_steps += [
            f"Every node needs {folder}, and the controller this slurm.conf. Unless they share "
            "both with this host, run the same command there.",
            "Then run `scontrol reconfigure`, once.",
        ]
    return plan


def _default_folder(draft: Draft, root: str) -> str:
    """Beside the file itself, so that whoever shares slurm.conf shares the launchers too."""
    if draft.is_configless:  # the nodes don't know where the controller has it
        return os.path.join(root, "etc/slurm/gpuhooks")
    return os.path.join(os.path.dirname(os.path.realpath(draft.path)), "gpuhooks")


def _check_folder(folder: str, place: Place, plan: Plan) -> None:
    setup.check_folder(folder)
    if not hook_lines.NAMEABLE.fullmatch(folder):
        raise InputError(f"slurm.conf can't name {folder!r}: leave out the quotes")
    closed = closed_to_users(folder)
    # Where slurm.conf is as closed, only root runs jobs.
    if closed and not closed_to_users(os.path.dirname(place.slurm_conf)):
        raise InputError(
            f"every task would fail, since users can't enter {closed}: open it, or name another "
            "folder with --hooks-dir"
        )
    written = setup.Setup(folder, os.path.realpath(sys.executable), place.layout.root, None, {})
    plan.notes += setup.access_faults(written)


def _must_do_without_task_prolog(draft: Draft, plan: Plan) -> bool:
    """A site that has its own has found a way to run it."""
    conf = draft.conf()
    if conf.get("TaskProlog") or not (why := why_no_task_prolog(conf, plugin_paths(conf))):
        return False
    plan.notes.append(
        f"{why}. So the TaskProlog is left out: jobs are recorded and get their settings, but no "
        "filter, notices or MPS. Run this again after the upgrade"
    )
    return True


def _put_hook(opened: Opened, name: str, folder: str, plan: Plan) -> tuple[str, list[str]]:
    """Return the launcher that slurm.conf now names, and the site's scripts that it must run."""
    draft, key, path = opened.draft, SLURM_KEYS[name], os.path.join(folder, name)
    chained = hook_lines.site_scripts(draft, name)
    for value in chained:
        if written := settings_of(value):  # it has more scripts than slurm.conf could list
            return value, list(written.chained)
    for value in chained:
        if value == path and not os.path.lexists(path):
            raise InputError(
                f"{draft.path} names {path}, which this host lacks: run this on a node that has it"
            )
        if not os.path.exists(hook_lines.scripts_of(value, name)[0]):
            plan.notes.append(f"this host has no {value}; it is kept, for the nodes that do")
        setup.check_apart(value, folder)
        if inside := next(filter(settings_of, hook_lines.scripts_of(value, name)), None):
            raise InputError(f"{key}={value} has our launcher {inside}: take that out first")
    if os.path.lexists(path) and settings_of(path) is None:
        raise InputError(f"{path} is not ours: name another folder with --hooks-dir")
    for entry in draft.entries(key)[: -len(draft.in_force(key))] if draft.release else ():
        plan.notes.append(f"Slurm takes only the last {key} line, so {entry.value} does not run")
    hook_lines.put_hook(draft, name, path)
    return path, chained


def _is_thin(opened: Opened, root: str) -> bool:
    return systemd.from_package() and root == "/" and not opened.config


def _launcher(opened: Opened, name: str, chained: list[str], root: str) -> str:
    if _is_thin(opened, root):
        return launchers.thin_launcher(name, chained)
    # `setup --python` may have chosen one that users can run.
    chosen = [w.python for w in opened.earlier.values() if w.libraries == spawn.libraries()]
    python = next(filter(os.path.isfile, chosen), os.path.realpath(sys.executable))
    return launchers.launcher(name, python, root, opened.config, chained, by="enable")
