"""A node without Slurm: tests run the launchers as slurmd would, with the variables it sets."""

import os
import pwd
import shutil
import subprocess

from support.cluster import SLOWNESS
from support.site import AMD_ALLOW, Site, as_user, until
from support.workers import wait_for_workers


class SimulatedNode(Site):
    waits_for_workers = True

    def __init__(self, folder, installation):
        super().__init__(folder, installation)
        self.set_gres()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.end_processes()
        if not failure:
            self.assert_no_crash()

    def set_gres(self, count=4, extra_lines="", extra_gres="", extra_conf=""):
        (devices := self.folder / "dev").mkdir(exist_ok=True)
        for minor in range(count):
            (devices / f"nvidia{minor}").touch()
        (self.folder / "slurm.conf").write_text(
            f"{self.conf_lines}GresTypes=gpu,shard,mps\n"
            f"NodeName=n1 Gres=gpu:{count}{extra_gres}\n{extra_conf}\n"
        )
        files = f"{devices}/nvidia[0-{count - 1}]"
        (self.folder / "gres.conf").write_text(f"Name=gpu File={files}\n{extra_lines}\n")

    def use_amd(self, gpus="8xmi250x", minors=None, gres_conf=None, extra_gres=""):
        """Slurm gets the simulator's render nodes, which `@` stands for in `gres_conf`."""
        self.simulate = {"gpus": gpus, **({"minors": minors} if minors else {})}
        self.configure(rules=[{"match": {}, "allow": AMD_ALLOW}])
        sim = self.sim()
        self.set_gres(len(sim.minors), extra_gres=extra_gres)
        files = ",".join(map(str, sorted(sim.minors)))
        gres_conf = gres_conf or f"Name=gpu File=@[{files}]"
        (self.folder / "gres.conf").write_text(gres_conf.replace("@", f"{sim.folder}/dri/renderD"))

    def add_to_module(self, path, code):
        """Have the hooks and their helpers run a copy of the package, with code added to a file."""
        lib, copy = self.installation.lib, self.folder / "edited"
        if not copy.exists():
            shutil.copytree(lib, copy)
            for launcher in self.hooks.iterdir():
                launcher.write_text(launcher.read_text().replace(str(lib), str(copy)))
        (copy / "gpuhooks" / path).write_text(f"{(lib / 'gpuhooks' / path).read_text()}\n{code}\n")

    def share_gpus(self):
        self.set_gres(extra_lines="Name=shard Count=16", extra_gres=",shard:16")

    def variables(self, job, gpus="0", comment=None, user=None, **more):
        account = pwd.getpwnam(user) if user else pwd.getpwuid(os.getuid())
        env = {
            "SLURM_CONF": self.env["SLURM_CONF"],
            "SLURM_CLUSTER_NAME": "lab",
            "SLURMD_NODENAME": "n1",
            "SLURM_NODELIST": "n1",
            "SLURM_JOB_ID": job,
            "SLURM_JOB_UID": account.pw_uid,
            "SLURM_JOB_GID": account.pw_gid,
            "SLURM_JOB_USER": account.pw_name,
            "SLURM_JOB_PARTITION": "p",
            "SLURM_JOB_RESTART_COUNT": 0,
            "SLURM_JOB_GPUS": gpus,
            "CUDA_VISIBLE_DEVICES": gpus,
            "SLURM_JOB_COMMENT": comment,
            **more,
        }
        return {name: str(value) for name, value in env.items() if value is not None}

    def start(self, launcher, env, user=None):
        return subprocess.Popen(
            [self.hooks / launcher],
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **as_user(user),
        )

    def _run(self, launcher, env, status, user=None):
        """Return the output. Like Slurm, wait for its end and not only for the exit."""
        with self.start(launcher, env, user) as process:
            output, _ = process.communicate(timeout=120 * SLOWNESS)
        assert process.returncode == status, output
        if self.waits_for_workers:
            wait_for_workers(self.layout().events)
        return output

    def prolog(self, job, gpus="0", comment=None, status=0, **more):
        return self._run("prolog", self.variables(job, gpus, comment, **more), status)

    def epilog(self, job, gpus="0", status=0, **more):
        env = self.variables(job, gpus, **{"SLURM_JOB_EXIT_CODE": 0, **more})
        return self._run("epilog", env, status)

    def task_prolog(self, job, gpus="0", status=0, user=None, **more):
        return self._run("task-prolog", self.variables(job, gpus, user=user, **more), status, user)

    def task_epilog(self, job, gpus="0", status=0, user=None, **more):
        return self._run("task-epilog", self.variables(job, gpus, user=user, **more), status, user)

    def step(self, job, script, **env):
        """Start a script under a process that looks like the job's slurmstepd. Needs root."""
        stepd = self.folder / "slurmstepd"
        if not stepd.exists():
            shutil.copy("/bin/sh", stepd)
        argv = [f"slurmstepd: [{job}.batch]", "-c", f"{script}; true"]
        return subprocess.Popen(argv, executable=stepd, env=env, stdin=subprocess.PIPE)

    def wait_for_rows(self, job, count=1):
        """Wait for this many more rows in the job's samples.csv."""
        wanted = len(self.rows(job)) + count
        until(lambda: len(self.rows(job)) >= wanted, f"rows of job {job}")
