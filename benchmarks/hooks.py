"""Times the launchers on eight simulated GPUs beside their baselines, and with the driver hung."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from measuring import Row, interleaved, print_rows, simulated_node, timed

from gpuhooks.hardware.simulator.node import Fault
from gpuhooks.records import rows
from support.workers import wait_for_workers

REQUEST = "gpu-clock=1320 gpu-power=300"
GPUS = "0,1,2,3,4,5,6,7"
DEADLINE_S = 3
LONG_S = 48 * 3600


def eight_gpus(node, **config):
    """The driver answers at once, since the baselines have none to wait for."""
    simulate = {"gpus": "8xh100", "timing": "instant"}
    node.configure(simulate=simulate, capture={"interval": "1s"}, **config)
    node.set_gres(count=8)


def launcher(node, name, job, gpus=GPUS, comment=None, **more):
    """The time that slurmd waits: until the launcher has exited and its output is closed."""
    env = node.variables(job, gpus, comment, **more)
    seconds = timed([node.hooks / name], env)
    wait_for_workers(node.layout().events)
    return seconds


def python(node, code):
    return timed([node.installation.python, "-IS", "-c", code], {})


def pynvml_alone(node):
    """Without a driver nvmlInit fails at once, so the baseline pays nothing for the simulator."""
    path = f"import sys; sys.path.append({str(node.installation.lib)!r})"
    return python(node, f"{path}\nimport pynvml\ntry: pynvml.nvmlInit()\nexcept Exception: pass")


def with_gpus(node):
    eight_gpus(node)

    def one_round(job):
        times = {"pynvml": pynvml_alone(node), "python": python(node, "pass")}
        times["prolog"] = launcher(node, "prolog", job, comment=REQUEST)
        assert len(node.changed()) == 8
        node.wait_for_rows(job)
        times["task"] = launcher(node, "task-prolog", job, SLURM_JOB_NAME="bench")
        times["epilog"] = launcher(node, "epilog", job, SLURM_JOB_EXIT_CODE=0)
        node.assert_at_rest()
        for name in ("prolog", "task-prolog", "task-epilog", "epilog"):
            times[f"no GPU {name}"] = launcher(node, name, job, None)
        return times

    got = interleaved(one_round, 21)
    no_gpu = max(seconds for name, seconds in got.items() if name.startswith("no GPU"))
    return [
        Row("Prolog: 8 GPUs locked, sampler started", got["prolog"], got["pynvml"], 2.5),
        Row("Epilog: 8 GPUs restored", got["epilog"], got["pynvml"], 2.5),
        Row("Slowest hook of a job with no GPU", no_gpu, got["python"], 0.3),
        Row("TaskProlog with something to do", got["task"], got["python"], 1.5),
    ]


def nothing_to_say(node):
    eight_gpus(node, mode="off")  # on simulated GPUs a task is otherwise told where they are
    node.prolog(7, GPUS)
    node.task_prolog(7, GPUS)

    def one_round(_):
        times = {"python": python(node, "pass")}
        for name in ("task-prolog", "task-epilog"):
            times[name] = launcher(node, name, 7, SLURM_STEP_ID=0)
        return times

    got = interleaved(one_round, 21)
    node.epilog(7, GPUS)
    slower = max(got["task-prolog"], got["task-epilog"])
    return [Row("Slower task hook with nothing to say", slower, got["python"], 0.3)]


def long_job(node):
    """The long job's files are those of a short one, repeated to 48 hours."""
    eight_gpus(node)
    samples = node.folder / "long.csv"

    def epilog_after(job, long):
        node.prolog(job, GPUS, REQUEST)
        time.sleep(2)
        if long:
            record = node.records(job)[0]
            head, names, *lines = (record / rows.SAMPLES).read_text().splitlines(keepends=True)
            if not samples.exists():
                samples.write_text(head + names + "".join(lines[-8:]) * LONG_S)
            os.link(samples, record / "long")
            (record / "long").rename(record / rows.SAMPLES)
        seconds = launcher(node, "epilog", job, SLURM_JOB_EXIT_CODE=0)
        node.assert_at_rest()
        return seconds

    def one_round(job):
        return {"short": epilog_after(job, False), "long": epilog_after(job + 50, True)}

    got = interleaved(one_round, 9)
    return [Row("Epilog after 48 h of samples, against 2 s", got["long"], got["short"], 1.2)]


def hanging(node):
    eight_gpus(node, deadline=f"{DEADLINE_S}s")
    slowest = 0
    for job, call in enumerate(["nvmlInit*", "*GetHandle*", "*TotalEnergy*", "*et*Locked*", "*"]):
        node.prolog(200 + job, "0,1", REQUEST)
        node.sim().set_faults(Fault(call, "hang"))
        prolog = launcher(node, "prolog", 300 + job, "2", REQUEST)
        slowest = max(slowest, prolog, launcher(node, "epilog", 200 + job, "0,1"))
        node.sim().set_faults()
        node.epilog(300 + job, "2")
        node.assert_at_rest()
    return [Row("Slowest hook, driver hung, against deadline + 1 s", slowest, DEADLINE_S + 1, 1)]


def crowd(node):
    """With the default deadline, and each hook timed from its own start."""
    node.configure(simulate="32xh100", deadline="10s", capture={"interval": "1s"})
    node.set_gres(count=32, extra_lines="Name=shard Count=128", extra_gres=",shard:128")

    def hook(name, number):
        gpu, comment = (number, REQUEST) if number < 16 else (16 + number % 16, None)
        return launcher(node, name, 100 + number, str(gpu), comment)

    with ThreadPoolExecutor(64) as pool:
        times = [max(pool.map(hook, [name] * 64, range(64))) for name in ("prolog", "epilog")]
    node.assert_at_rest()
    return [Row("Slowest of 64 hooks at once, against deadline + 1 s", max(times), 11, 1)]


def measure():
    for part in (with_gpus, nothing_to_say, long_job, hanging, crowd):
        with simulated_node() as node:
            yield from part(node)


if __name__ == "__main__":
    sys.exit(print_rows(measure()))
