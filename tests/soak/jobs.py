"""The jobs that the soak submits. Each one's name says what it asked for."""

from soak.lab import AMD
from support.slurm_site import OTHER_USER, USER

# By name: its weight, its comment, and the settings that it may find on its GPUs.
REQUESTS = {
    "plain": (30, "", {}),
    "clock": (15, "gpu-clock=1320", {"clock"}),
    "both": (15, "gpu-clock=900-1200 gpu-power=300", {"clock", "power"}),
    "memory": (
        10,
        "gpu-mem-clock=high gpu-compute-mode=exclusive",
        {"mem_clock", "application", "compute_mode"},
    ),
    "optional": (15, "gpu-power=250 gpu-optional", {"power"}),
    "mps": (4, "gpu-mps", {"compute_mode"}),
    "refused": (4, "gpu-power=900", {}),
    "auto": (0, "gpu-clock=auto gpu-slowdown=20%", {"clock"}),
    "steady": (0, "gpu-clock=1320 gpu-power=300", {"clock", "power"}),
}
SCRIPTS = {
    "true": 40,
    "exit 3": 15,
    "sleep 1.5": 20,
    "kill -9 $$": 10,
    "srun true": 5,
    "{load} --seconds 1": 9,
    "{load} --seconds 8": 1,  # long enough for a snapshot, and a copy while it runs
}
AUTO_EVERY = 60
LARGEST_ARRAY = 6


class Jobs:
    def __init__(self, lab, dice):
        self._lab, self._dice = lab, dice
        self._next_auto = 0
        self.submitted = 0

    def submit_steady(self):
        return self._sbatch("steady", "exec sleep infinity", "-wn1", "--gres=gpu:1")

    def submit(self, most):
        """One job, or an array of up to `most`."""
        dice = self._dice
        if self.submitted >= self._next_auto:
            self._next_auto = self.submitted + AUTO_EVERY
            self._sbatch("auto", "{load} --work membw --seconds 25", f"-x{AMD}", "--gres=gpu:1")
            self.submitted += 1
            return
        (name,) = dice.choices(list(REQUESTS), [weight for weight, *_ in REQUESTS.values()])
        (script,) = dice.choices(list(SCRIPTS), SCRIPTS.values())
        count = min(most, dice.choice((1, dice.randint(2, LARGEST_ARRAY))))
        options = [f"--gres=gpu:{dice.choices((1, 2), (4, 1))[0]}"]
        options += [f"--array=1-{count}"] * (count > 1)
        is_wide = dice.random() < 0.06
        user = dice.choice((USER, OTHER_USER))
        self._sbatch(name, script, *options, user=user, is_wide=is_wide)
        self.submitted += count

    def _sbatch(self, name, script, *options, user=USER, is_wide=False):
        script = script.format(load=f"{self._lab.installation.gpuhooks} simulate load")
        return self._lab.submit(
            *options,
            f"--nodes={1 + is_wide}",
            f"--job-name={name}",
            f"--comment={REQUESTS[name][1]}",
            script=f"{'srun ./begin || exit' if is_wide else '. ./begin'}\n{script}",
            user=user,
        )
