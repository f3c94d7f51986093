"""Where one node's state lives. The launchers repeat `claims` and `verdicts` in shell."""

from __future__ import annotations

# os is imported where it is needed, since the TaskProlog does without.

# The link through which each folder of code was reached, where an upgrade moves such a link.
LINKS: dict[str, str] = {}
REFUSAL_TOLD = "told-refusal"  # in a job's drop folder: a task has printed why the job is stopped
TASK_CRASH = "crash"  # there too: the traceback of a task hook, which can't write the node's log


class Layout:
    """These paths don't come from the config, so no edit of it can hide a running job's state."""

    def __init__(self, root: str, node: str) -> None:
        self.root = root
        self.node = node
        top = root.rstrip("/")
        self.default_spool = f"{top}/var/spool/gpuhooks"
        self.default_log = f"{top}/var/log/gpuhooks"

        # Cleared by a reboot, like the GPUs' settings.
        self.run = f"{top}/run/gpuhooks/{node}"
        self.verdicts = f"{self.run}/verdicts"
        self.drop = f"{self.run}/drop"
        self.mps = f"{self.run}/mps"
        self.simulator = f"{self.run}/simulator"
        self.named_by_slurmd = f"{self.run}/named-by-slurmd"
        # A user who could open a lock file could hold it, so all locks are in here.
        self.private = f"{self.run}/private"
        self.claims = f"{self.private}/claims"
        self.ended = f"{self.private}/ended"
        self.gpus = f"{self.private}/gpus"
        self.events = f"{self.private}/events"
        self.mps_state = f"{self.private}/mps"
        self.crashes = f"{self.private}/crashes.json"
        self.orders = f"{self.private}/orders.json"
        self.hooks_config = f"{self.private}/config-path"
        self.sampler_pid = f"{self.private}/sampler.pid"  # a running sampler holds its lock
        self.sampler_fifo = f"{self.private}/sampler.fifo"
        self.snapshot_lock = f"{self.private}/snapshots.lock"
        self.copy_running = f"{self.private}/copy-running"  # asks for a snapshot now

        # Kept over a reboot.
        self.lib = f"{top}/var/lib/gpuhooks/{node}"
        self.last_good_config = f"{self.lib}/last-good-config.json"
        self.caps = f"{self.lib}/caps.json"
        self.disabled = f"{self.lib}/disabled"  # by `gpuhooks disable`
        self.drain = f"{self.lib}/drain"
        self.last_admin_gid = f"{self.lib}/admin-gid"
        self.open_records = f"{self.lib}/open"
        self.ledger = f"{self.lib}/ledger"
        self.outbox = f"{self.lib}/outbox"
        self.backlog = f"{self.lib}/backlog"
        self.last_archive = f"{self.lib}/archive.json"

    def lock(self, name: str) -> str:
        return f"{self.private}/{name}.lock"

    def claim_folder(self, claim_id: str) -> str:
        import os

        live = f"{self.claims}/{claim_id}"
        return live if os.path.isdir(live) else f"{self.ended}/{claim_id}"

    def create(self) -> None:
        import os

        umask = os.umask(0o022)  # tasks must reach their verdicts, whoever comes first after boot
        try:
            os.makedirs(self.private, 0o700, exist_ok=True)
            for folder in (self.claims, self.ended, self.gpus, self.verdicts, self.drop):
                os.makedirs(folder, 0o755, exist_ok=True)
            os.makedirs(self.events, exist_ok=True)
            if not os.path.exists(self.sampler_fifo):
                self._create_samplers_files()
        finally:
            os.umask(umask)

    def _create_samplers_files(self) -> None:
        """They are made ahead, so that a sampler can start when /run has no inode left."""
        import contextlib
        import os

        for path in (self.sampler_pid, self.lock("sampler-start")):
            os.close(os.open(path, os.O_CREAT, 0o600))
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self.sampler_fifo, 0o600)


def slurmds_node(root: str) -> str | None:
    """The name under which Prologs have run here since boot, if there is just one."""
    import os

    try:
        names = os.listdir(os.path.join(root, "run/gpuhooks"))
    except OSError:
        return None
    names = [name for name in names if os.path.exists(Layout(root, name).named_by_slurmd)]
    return names[0] if len(names) == 1 else None


def user_records() -> str:
    """Where `gpuhooks run` keeps an ordinary user's records, and all simulated ones."""
    import os

    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.expanduser("~/.local/state")
    return os.path.join(state, "gpuhooks")
