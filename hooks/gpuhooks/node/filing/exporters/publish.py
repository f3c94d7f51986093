"""Rewrites what Prometheus reads from the node's state, so that any caller repairs all of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping

from gpuhooks.node.control.claims import Claim, Claims, split_id
from gpuhooks.node.filing import ledger
from gpuhooks.node.filing.exporters import counters, dcgm, textfile
from gpuhooks.node.filing.sink import Sink
from gpuhooks.node.site import Site
from gpuhooks.system import files
from gpuhooks.system.deadline import Call, Deadline, TimedOut, boot_time
from gpuhooks.system.layout import Layout

_LOCK_PATIENCE_S = 10.0
_REFRESH_EVERY_S = 5.0


class ExportersSink(Sink):
    """It needs no queue: the next filing, or the sampler, writes everything again."""

    purpose = "publish the metrics"

    def is_due(self) -> bool:
        return self.site.exports

    def deliver(self) -> None:
        asked = self.request
        publish(self.layout, self.site, asked.hook, asked.hook_s, asked.refused)


def publish(
    layout: Layout,
    site: Site,
    hook: str | None = None,
    seconds: float = 0.0,
    refused: bool = False,
) -> None:
    """With `hook`, also count one run of it."""
    with files.locked(layout.lock("lane-exporters"), Deadline(_LOCK_PATIENCE_S)):
        claims = Claims(layout)
        names = sorted(claims.live_ids(), key=lambda name: split_id(name)[1])
        live = {name: claims.load(name) for name in names}
        try:
            if folder := site.dcgm_mapping:
                # A job's Epilog goes by the config at its start, and would not tidy another place.
                ours = {n: c for n, c in live.items() if not c or c.site.dcgm_mapping == folder}
                dcgm.write_mapping(folder, ours)
        finally:
            if site.textfile:
                counted = counters.load(layout)
                counted.refusals += refused
                if hook:
                    counted.hooks.setdefault(hook, counters.Times()).add(seconds)
                _write_textfile(site.textfile, site, claims, live, counted)


def textfile_path(named: str, node: str) -> str:
    """The config names the file, or the collector's folder."""
    return named if named.endswith(".prom") else os.path.join(named, f"gpuhooks-{node}.prom")


def _write_textfile(
    path: str,
    site: Site,
    claims: Claims,
    live: Mapping[str, Claim | None],
    counted: counters.Counters,
) -> None:
    layout = claims.layout
    jobs = [c for c in live.values() if c and c.sampled and c.site.textfile == path]
    samples = textfile.job_samples(claims, jobs, counted)
    unsent = ledger.waiting(layout, site.archive, site.ledger)
    samples += textfile.health_samples(claims, counted, len(jobs), unsent)
    counters.save(layout, counted)
    path = textfile_path(path, layout.node)
    folder, name = os.path.split(path)
    files.remove_unfinished(files.make_folder(folder), f"{name}.")
    files.write(path, textfile.render(layout.node, samples), mode=0o644)


class Refresher:
    """For the sampler, whose ticks must not wait for a lock or a disk."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._call: Call[None] | None = None
        self._due = 0.0

    def refresh(self, sites: Iterable[Site], soon: bool = False) -> None:
        if soon:
            self._due = 0
        if boot_time() < self._due or (self._call and not self._call.done()):
            return
        # After a change of jobs the next chores write again: by then there is a first reading.
        self._due = 0 if soon else boot_time() + _REFRESH_EVERY_S
        places = {(site.textfile, site.dcgm_mapping): site for site in sites}
        places.pop((None, None), None)
        self._call = Call(lambda: self._publish(places.values()))

    def _publish(self, sites: Iterable[Site]) -> None:
        for site in sites:
            with contextlib.suppress(TimedOut, OSError):  # each filing meets it too, and logs it
                publish(self._layout, site)
