"""The plan of `gpuhooks disable`.

The launchers stay: slurmd names them until it is reconfigured, and a running step until it ends.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable

from gpuhooks.admin import containers, launchers, withdraw
from gpuhooks.admin.conf_edit import hook_lines
from gpuhooks.admin.enable import config as keys
from gpuhooks.admin.enable import units
from gpuhooks.admin.enable.enabling import Opened, Place, edit_conf, open_conf
from gpuhooks.admin.enable.plan import Change, Plan, read
from gpuhooks.admin.launchers import Written
from gpuhooks.node.control.claims import Claims, split_id
from gpuhooks.node.mps import daemons
from gpuhooks.node.site import is_disabled, site_for
from gpuhooks.policy import loader
from gpuhooks.policy.config import Config
from gpuhooks.slurm import programs
from gpuhooks.slurm.clients import Clients
from gpuhooks.system import files, systemd
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout

_CONTROLLER_S = 5.0


def plan_disable(place: Place, say: Callable[[str], None]) -> Plan:
    plan, root = Plan(), place.layout.root
    opened = open_conf(place, plan)
    running = _in_slurmd(place.slurm_conf)
    # Where slurm.conf is shared, another node may have taken our lines out already.
    ours = {**(running or {}), **opened.earlier}
    for path, written in ours.items():
        # The other three do nothing for a job that this one has not taken up.
        if (
            written.name == "prolog"
            and written.root == root
            and os.path.dirname(path) != systemd.LAUNCHERS
        ):
            text = launchers.disabled(read(path) or "")
            plan.write(path, text, 0o755, ", so that it runs only the site's scripts")
    staying = _staying(opened)
    plan.notes += [f"{path} stays in slurm.conf, to run the site's scripts" for path in staying]

    nodes = withdraw.nodes_under(root)
    with_mps = [name for layout in nodes for name in _with_mps(layout)]
    if with_mps:
        jobs = ", ".join(split_id(name)[0] for name in with_mps)
        raise Failure(
            f"nothing was changed, since these jobs would lose their MPS daemon: {jobs}. Set "
            "`mode: off` so that no more start, and run this again when they have ended"
        )
    units.turn_off(plan, root)
    if plan.changes or ours:
        for layout in {each.node: each for each in (place.layout, *nodes)}.values():
            _mark_disabled(plan, layout)
    if plan.changes or any(map(_has_work, nodes)):
        _put_back(plan, root, nodes, say)
    edit_conf(opened.draft, plan)
    if config := opened.config or loader.find_config(place.slurm_conf):
        keys.take_out(plan, config)

    if plan.reconfigure:
        plan.next_steps.append(
            "Run the same command on every node and on the controller, and then "
            "`scontrol reconfigure`, once."
        )
    if running is None or (running and not staying):
        # Until then, a container fails without its mounts.
        plan.next_steps.append("Once Slurm is reconfigured, run this again to clear up the rest.")
    elif not staying:
        for path in containers.written_by_enable(root):
            plan.remove(path)
    return plan


def _mark_disabled(plan: Plan, layout: Layout) -> None:
    def do() -> None:
        files.make_folder(layout.lib, 0o700)
        files.write(layout.disabled, "")

    if not is_disabled(layout):
        what = f"keep `recover` from setting baselines on {layout.node}, and from draining it"
        plan.changes.append(Change(what, do))


def _staying(opened: Opened) -> list[str]:
    scripts = (
        script
        for name in launchers.SLURM_KEYS
        for value in hook_lines.site_scripts(opened.draft, name)
        for script in hook_lines.scripts_of(value, name)
    )
    found = list(filter(launchers.settings_of, scripts))
    if unlisted := [path for path in found if path not in opened.earlier]:
        raise Failure(f"a pattern in slurm.conf has our launcher {unlisted[0]}: take it out first")
    return found


def _with_mps(layout: Layout) -> list[str]:
    claims = Claims(layout)
    site = site_for(loader.last_good(layout) or Config(), layout)
    served = (name for daemon in daemons.daemons(claims, site) for name in daemon.state.claims)
    return sorted(filter(claims.is_live, served))


def _has_work(layout: Layout) -> bool:
    claims = Claims(layout)
    journals = map(claims.journals.load, claims.journals.journalled())
    is_set = any(not journal or journal.holder or journal.baseline.given() for journal in journals)
    return bool(claims.live_ids() or claims.ended_ids() or claims.journals.dirty() or is_set)


def _put_back(plan: Plan, root: str, nodes: list[Layout], say: Callable[[str], None]) -> None:
    """No Epilog of ours will come, so running jobs lose their settings now."""

    def do() -> None:
        withdraw.wait_for_hooks(root, withdraw.nodes_under(root), only=("prolog", "recover"))
        work = functools.partial(withdraw.put_back, how="disabled")
        busy = filter(_has_work, withdraw.nodes_under(root))
        restored = [withdraw.supervise(layout, work, say) for layout in busy]
        if not all(restored):
            plan.unfinished = True
            plan.next_steps.append("Not all is put back: run this again, or reboot the node.")

    jobs = [split_id(name)[0] for layout in nodes for name in Claims(layout).live_ids()]
    running = f", and close the records of the running jobs {', '.join(jobs)}" if jobs else ""
    plan.changes.append(Change(f"put back every GPU that was changed{running}", do))


def _in_slurmd(slurm_conf: str) -> dict[str, Written] | None:
    """A running slurmd has the controller's hooks, whatever the file says. None: no answer."""
    if not programs.running_slurmd(slurm_conf):
        return {}
    try:
        shown = Clients(slurm_conf, _CONTROLLER_S).run("scontrol", "show", "config")
    except Failure:
        return None
    paths = re.findall(r"(?m)^(?:Task)?(?:Pro|Epi)log(?:\[\d+])? *= (/.*)", shown)
    return {path: written for path in paths if (written := launchers.settings_of(path))}
