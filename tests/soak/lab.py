"""The soak's cluster, which begins on the last release, and its witnesses."""

import contextlib
import threading

from support.cluster import SLOWNESS
from support.installation import Installation
from support.releases import RELEASES, Release
from support.site import AMD_ALLOW, CONFIG
from support.slurm_site import Lab

*_, LAST_RELEASE = RELEASES
# One job stays on STEADY throughout, so that a leak in its sampler would add up.
STEADY, AMD = "n1", "n2"
GPUS = {STEADY: 4, AMD: 8, "n3": 4, "n4": 4, "n5": 4}
NVIDIA = [node for node in GPUS if node != AMD]
GRES_CONF = f"""\
NodeName={",".join(NVIDIA)} Name=gpu File=@/nvidia[0-3]
NodeName={AMD} Name=gpu File=@/renderD[128-135] Flags=amd_gpu_env"""

# Both use only the shell's own commands, and so cost a job next to nothing.
PROLOG = """\
read -r now _ </proc/uptime
echo "$SLURM_JOB_ID $SLURMD_NODENAME $now" >>{folder}/work/prologs
exec {folder}/hooks/prolog"""
BEGIN = """\
read -r now _ </proc/uptime
IFS=,
for gpu in ${{SLURM_STEP_GPUS:-$SLURM_JOB_GPUS}}; do
    read -r state <{folder}/gpus/$SLURMD_NODENAME.$gpu
    echo "$SLURM_JOB_ID $SLURMD_NODENAME $now $gpu $state" >>{folder}/work/starts
done"""


def uptime():
    """The witnesses' clock."""
    with open("/proc/uptime") as file:
        return float(file.read().split()[0])


class Releases:
    """As the packages do it, the upgrade moves a link from one release to the next."""

    def __init__(self, folder):
        for name in ("old", "new"):
            (folder / name).mkdir(0o755)
        self._new = Installation(folder / "new")
        self.installed = Release(folder / "old", LAST_RELEASE)
        link = self.installed.lib
        link.symlink_to(link.rename(link.with_name(LAST_RELEASE)))

    def upgrade(self):
        link = self.installed.lib.with_name("next")
        link.symlink_to(self._new.lib)
        link.rename(self.installed.lib)


class SoakLab(Lab):
    def __init__(self, folder):
        self._releases = Releases(folder)
        self.archive, self.metrics = folder / "archive", folder / "metrics"
        self.is_upgraded = False
        self._commands = {node: threading.Lock() for node in GPUS}
        super().__init__(
            folder,
            self._releases.installed,
            gres_conf=GRES_CONF,
            accounting=True,
            nodes={node: f"Gres=gpu:{count}" for node, count in GPUS.items()},
            settings={"Prolog": folder / "work/witness", "MinJobAge": 60},
        )

    def cli(self, *argv, node=STEADY, **options):
        with self._commands[node]:
            return super().cli(*argv, node=node, **options)

    def configure(self):
        paths = {"archive": self.archive, "textfile": self.metrics}
        paths["dcgm_mapping"] = self.folder / "dcgm"
        super().configure(
            deadline=f"{10 * SLOWNESS:g}s",
            summary="always",
            capture={"interval": "1s"},
            accounting={"sacct": True},
            paths={key: str(path) for key, path in paths.items()},
            simulate={**self.simulate, "meter": "cray", "nodes": {AMD: "8xmi250x"}},
            governor={"window": "2s"},  # on a crowded machine a change of clock takes one
            filters={"amd": {"vendor": "amd"}},
            rules=[{"match": {"devices": "amd"}, "allow": AMD_ALLOW}, *CONFIG["rules"]],
        )

    @contextlib.contextmanager
    def running(self):
        with super().running():
            for name, text in (("witness", PROLOG), ("begin", BEGIN)):
                self.write_command(name, text.format(folder=self.folder))
            for name in ("prologs", "starts"):
                (self.work / name).touch()
                (self.work / name).chmod(0o666)
            (self.folder / "gpus").mkdir(0o755)
            for node in GPUS:
                self._link_gpus(node)
            yield self

    def _link_gpus(self, node):
        sim = self.sim(node)
        for gpu in range(GPUS[node]):
            state = f"{sim.folder}/gpu{self.index_of(node, gpu)}.json"
            (self.folder / f"gpus/{node}.{gpu}").symlink_to(state)

    def index_of(self, node, gpu):
        """The simulator's index of the GPU that Slurm numbers so."""
        minors = self.sim(node).minors
        return minors.index(sorted(minors)[gpu])

    def upgrade(self):
        """By the steps of the manual."""
        # Unlike a hook, a command that is under way would go on importing through the link.
        with contextlib.ExitStack() as no_commands:
            for lock in self._commands.values():
                no_commands.enter_context(lock)
            self._releases.upgrade()
        self.cli("setup", self.hooks)
        for node in GPUS:
            self.cli("recover", node=node, check=False)
        self.is_upgraded = True

    def ask(self, *argv):
        """The lines of one of Slurm's commands, split at each `|`."""
        lines = self.slurm.run(*argv, check=True, timeout=120).stdout.splitlines()
        return [line.split("|") for line in lines]
