"""What goes wrong, each kind in a thread of its own. The diary says when."""

import collections
import contextlib
import errno
import itertools
import math
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil
import pynvml
import pytest

from gpuhooks.hardware.device import TIMINGS
from gpuhooks.hardware.simulator.faults import Fault
from soak.lab import AMD, GPUS, STEADY, uptime
from support import mounts
from support.cluster import SLOWNESS

CAP_W = 450  # which no job asks for
RECOVER_EVERY_S = 120  # as its timer would
PATIENCE_S = 180 * SLOWNESS
LOST = pynvml.NVML_ERROR_GPU_IS_LOST
CODES = (pynvml.NVML_ERROR_UNKNOWN, pynvml.NVML_ERROR_NO_PERMISSION, LOST)
# A GPU can be put back while these fail.
READINGS = ("*Energy*", "*Processes*", "Get:gpu_metrics", "Get:*_err_count")
# It can't while the driver lies about which GPU it is or what its limit is, as with these.
NEEDED = ("nvmlDevice*", "Get:*", "Get:power1_cap")
LIES = ("wild", "garbled")
CALLS = ("*Set*", "*Reset*", "*Energy*", "*Handle*", "*Processes*", "nvmlInit*", "nvmlDevice*")
AMD_CALLS = ("Set:*", "Get:gpu_metrics", "Get:*_err_count", "Get:power1_cap", "Get:*")
ILLS = ("xid", "lost", "ecc", "recovery_action", "remap_failed", "nvlinks_down")
AMD_ILLS = ("lost", "ecc")


@dataclass
class Episode:
    what: str
    node: str | None
    start: float
    end: float = math.inf  # for a node, when it is in service again
    detail: object = None
    may_drain: bool = False
    may_delay: bool = False  # the putting back of a GPU
    sick_gpu: int | None = None
    sickened: float = math.inf
    cured: float = math.inf

    def covers(self, node, at):
        return self.node == node and self.start <= at <= self.end


class Mishaps:
    def __init__(self, lab, seed):
        self._lab, self._seed = lab, seed
        self._over = threading.Event()
        self._threads = []
        self._spared = set()  # sick nodes that have had their kill
        self.diary = []
        self.stayed_drained, self.never_drained = [], []
        self.running_jobs = []  # as the controller last said
        self.controller = threading.Lock()  # held while it is away

    @contextlib.contextmanager
    def happening(self):
        """On leaving, each mishap is brought to its end."""
        tracks = [(self._on_node, node) for node in GPUS]
        tracks += [(self._kills,), (self._cancels,), (self._outages,)]
        with ThreadPoolExecutor(len(tracks)) as pool:
            try:
                for number, (track, *args) in enumerate(tracks):
                    dice = random.Random(f"{self._seed} {number}")
                    self._threads.append(pool.submit(track, dice, *args))
                yield
            finally:
                self._over.set()
        self.raise_errors()

    def raise_errors(self):
        for thread in self._threads:
            if thread.done():
                thread.result()

    def tally(self):
        return collections.Counter(episode.what for episode in self.diary)

    def _rest(self, seconds):
        """Return whether the soak goes on."""
        return not self._over.wait(seconds * SLOWNESS)

    @contextlib.contextmanager
    def _episode(self, what, node=None, **facts):
        self.diary.append(episode := Episode(what, node, uptime(), **facts))
        yield episode
        episode.end = uptime()

    def _on_node(self, dice, node):
        """A node has one of these at a time, since a driver that lies can hide a sick GPU."""
        deck = [self._slow, self._cap, *[self._sicken] * (node != STEADY)]
        deck += ["error", "error", "hang", "delay", "ignore", "wild", "garbled"]
        recovered = time.monotonic()
        while True:
            for card in dice.sample(deck, len(deck)):
                if not self._rest(dice.uniform(2, 35)):
                    return
                card(dice, node) if callable(card) else self._fault(dice, node, card)
                if time.monotonic() - recovered > RECOVER_EVERY_S:
                    self._lab.cli("recover", node=node, check=False)
                    recovered = time.monotonic()

    def _slow(self, dice, node):
        with self._episode("slow drivers", node, may_delay=True):
            self._lab.sim(node).set_timing(TIMINGS["slow"])
            self._rest(dice.uniform(3, 10))
            self._lab.sim(node).set_timing(None)
            self._rest(5)  # for those who wait their turn

    def _cap(self, dice, node):
        with self._episode("caps", node) as episode:
            seconds, expires = dice.randint(3, 10), dice.random() < 0.5
            episode.detail = "expires" if expires else "lifted"
            lasting = ("--for", f"{seconds}s") if expires else ()
            self._lab.cli("cap", f"{CAP_W}W", *lasting, node=node, check=False)
            time.sleep(seconds)
            if expires:
                time.sleep(5 * SLOWNESS)
            else:
                self._lab.cli("cap", "--lift", node=node, check=False)

    def _fault(self, dice, node, effect):
        call = dice.choice(AMD_CALLS if node == AMD else CALLS)
        if effect == "ignore":
            # A reset of a clock lock can't be read back, so one that does nothing can't be noticed.
            call = "Set:power1_cap" if node == AMD else "*SetPower*"
        gpu = None if call == "nvmlInit*" else dice.choice((None, dice.randrange(GPUS[node])))
        code = errno.EIO if node == AMD else dice.choice(CODES)
        fault = Fault(call, effect, gpu, code, seconds=0.3 * (effect == "delay"))
        breaks = (
            effect == "ignore"
            or (effect == "error" and (code == LOST or call not in READINGS))
            or (effect in LIES and call in NEEDED)
        )
        what = f"driver faults ({effect})"
        with self._episode(what, node, detail=fault, may_drain=breaks, may_delay=True):
            self._lab.sim(node).set_faults(fault)
            self._rest(dice.uniform(0.5, 13 if effect == "hang" else 4))
            self._lab.sim(node).set_faults()
            if breaks:
                self._bring_back(node)
            else:
                self._rest(2)

    def _sicken(self, dice, node):
        lab, ill = self._lab, dice.choice(AMD_ILLS if node == AMD else ILLS)
        gpu = dice.randrange(GPUS[node])
        index = lab.index_of(node, gpu)
        # Some ills show only against an earlier look.
        lab.cli("recover", node=node, check=False)
        with self._episode("sick GPUs", node, detail=ill, may_drain=True, may_delay=True) as sick:
            lab.sim(node).sicken(index, ill)
            sick.sick_gpu, sick.sickened = gpu, uptime()
            # The jobs get the first chance to find it.
            if not self._reaches(node, ("draining", "drained"), 30):
                lab.cli("recover", node=node, check=False)
            if not self._reaches(node, ("drained",), PATIENCE_S):
                self.never_drained.append(f"{node} was not drained for {sick}")
            sick.cured = uptime()
            lab.sim(node).cure(index, "replace")
            self._bring_back(node)
        self._spared.discard(node)

    def _state(self, node):
        with self.controller:
            ((state,),) = self._lab.ask("sinfo", "-h", f"--nodes={node}", "-pp", "--format=%T")
        return state.rstrip("*")

    def _reaches(self, node, states, seconds):
        give_up = time.monotonic() + seconds
        while self._state(node) not in states:
            if time.monotonic() > give_up:
                return False
            time.sleep(1)
        return True

    def _bring_back(self, node):
        """As the runbook says, and with no help from `health --clear` or `scontrol`."""
        give_up = time.monotonic() + PATIENCE_S
        for pause_s in itertools.count(1):
            done = self._lab.cli("recover", node=node, check=False)
            time.sleep(pause_s)  # a drain may be on its way
            if not (self._state(node).startswith("drain") or done.returncode):
                return
            if time.monotonic() > give_up:
                self.stayed_drained.append(f"{node} is well, but: {done.stdout}{done.stderr}")
                return

    def _kills(self, dice):
        """A hook's worker is a fork of it, and goes by its role."""
        while self._rest(dice.uniform(0, 3)):
            with contextlib.suppress(IndexError, psutil.Error):
                victim = dice.choice(self._lab.processes())
                argv = victim.cmdline()
                role = argv[argv.index("-c") + 2] if "-c" in argv else "MPS"
                node = victim.environ().get("SLURMD_NODENAME")
                node = next((word for word in argv if word in GPUS), node)
                if (role, node) == ("sampler", STEADY) or node in self._spared:
                    continue
                # A Prolog that loses both its processes can't stop a job that asked for nothing.
                if any(e.sick_gpu is not None and e.covers(node, uptime()) for e in self.diary):
                    self._spared.add(node)
                with self._episode(f"kills of {role}", detail=(node, victim.pid)):
                    victim.kill()

    def _cancels(self, dice):
        while self._rest(dice.uniform(0, 6)):
            if jobs := self.running_jobs:
                with self.controller, self._episode("cancels", detail=(job := dice.choice(jobs))):
                    self._lab.slurm.run("scancel", job)

    def _outages(self, dice):
        lab, pause_s = self._lab, 5
        outages = {
            "outages of the controller": self._controller_away,
            "outages of slurmdbd": lambda: lab.slurm.paused("slurmdbd"),
            "hangs of the archive": lambda: mounts.hung(lab.archive),
            "bare mount points of the archive": lambda: mounts.tmpfs(lab.archive),
        }
        while True:
            for what in dice.sample(list(outages), len(outages)):
                if not self._rest(dice.uniform(0, 2 * pause_s)):
                    return
                # Where it can't be mounted, the tally lacks it.
                with contextlib.suppress(pytest.skip.Exception), outages[what]():  # noqa: SIM117
                    with self._episode(what):
                        self._rest(dice.choice((3, 8, 25)))  # a call to Slurm may take 20 s
            pause_s = min(2 * pause_s, 60)

    @contextlib.contextmanager
    def _controller_away(self):
        with self.controller, self._lab.slurm.paused("slurmctld"):
            yield
