"""Times the launchers on eight simulated GPUs beside their baselines, and with the driver hung.

python benchmarks/hooks.py [PART...]     # see PARTS
"""

import functools
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import Row, interleaved, print_rows, simulated_node, timed

from gpuhooks.hardware.device import TIMINGS
from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.records import rows
from support.workers import wait_for_workers

REQUEST = "gpu-clock=1320 gpu-power=300"
GPUS = "0,1,2,3,4,5,6,7"
DEADLINE_S = 3
LONG_S = 48 * 3600


def eight_gpus(node, simulate=(), **config):
    simulate = {"gpus": "8xh100", **dict(simulate)}
    node.configure(simulate=simulate, capture={"interval": "1s"}, **config)
    node.set_gres(count=8, extra_conf="PrologFlags=Alloc")  # else a Prolog returns after 18 s


def launcher(node, name, job, gpus=GPUS, comment=None, **more):
    """The time that slurmd waits: until the launcher has exited and its output is closed."""
    env = node.variables(job, gpus, comment, **more)
    seconds = timed([node.hooks / name], env)
    wait_for_workers(node.layout().events)
    return seconds


def python(node, code="pass", *arguments):
    """Its seconds, and what it printed."""
    argv, start = [node.installation.python, "-IS", "-c", code, *arguments], time.perf_counter()
    done = subprocess.run(argv, env={}, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return time.perf_counter() - start, done.stdout


def bare(node, code, *arguments):
    """Its seconds, and those of them in which it loaded the simulator."""
    first = f"import sys; sys.path.append({str(node.installation.lib)!r}); import bare_hook"
    # Like our hooks, it does not wait for Python to tidy up.
    last = "sys.stdout.flush(); import posix; posix._exit(0)"
    seconds, said = python(node, f"{first}; {code}; {last}", *arguments, node.sim().folder)
    return seconds, float(said)


def with_gpus(node):
    eight_gpus(node)
    script = shutil.copy(Path(__file__).with_name("bare_hook.py"), node.installation.lib)
    subprocess.run([node.installation.python, "-m", "compileall", "-q", script], check=True)
    # A hook needs json, typing and the like on a real GPU too, so they are not taken off its time.
    only_simulator = "import gpuhooks.node.lifecycle.end; bare_hook.load_simulator(sys.argv[1])"

    def one_round(job):
        times, simulator_s = {}, bare(node, only_simulator)[1]
        for name, changed in (("prolog", 8), ("epilog", 0)):
            seconds, loading_s = bare(node, "bare_hook.main()", name)
            times[f"bare {name}"], times[f"net bare {name}"] = seconds, seconds - loading_s
            assert len(node.changed()) == changed
        times["prolog"] = launcher(node, "prolog", job, comment=REQUEST)
        assert len(node.changed()) == 8
        node.wait_for_rows(job)
        times["epilog"] = launcher(node, "epilog", job, SLURM_JOB_EXIT_CODE=0)
        node.assert_at_rest()
        return times | {f"net {name}": times[name] - simulator_s for name in ("prolog", "epilog")}

    got = interleaved(one_round, 11)
    for name, what in (("prolog", "Prolog, 8 GPUs locked"), ("epilog", "Epilog, 8 GPUs restored")):
        yield Row(f"{what}, to the bare calls", got[name], got[f"bare {name}"], 2)
        net = got[f"net {name}"], got[f"net bare {name}"]
        yield Row("The same, less the loading of the simulator", *net, 2)


def eight_at_once(node, *, persistence):
    """Each has a GPU of its own. The baseline is the time for which they must hold the driver."""
    slow = TIMINGS["slow"]
    eight_gpus(node, {"timing": "slow", "persistence": persistence}, deadline="60s")
    each_s = slow.init_s + 2 * slow.setter_s
    if not persistence:  # the GPU is attached, and the mode switched on
        each_s += slow.attach_s + slow.setter_s

    def prolog(gpu):
        env = node.variables(100 + gpu, str(gpu), REQUEST)
        seconds = timed([node.hooks / "prolog"], env)
        assert gpu in node.changed()
        return seconds

    node.sim()  # its files are made now
    with ThreadPoolExecutor(8) as pool:
        slowest = max(pool.map(prolog, range(8)))
    node.sim().set_timing(TIMINGS["instant"])
    for gpu in range(8):
        node.epilog(100 + gpu, str(gpu))
    node.assert_at_rest()
    what = (
        f"Slowest of 8 Prologs, slow driver, {'warm' if persistence else 'cold'}, to its own time"
    )
    return [Row(what, slowest, 8 * each_s, 1.2)]


def no_python(node):
    """On simulated GPUs a task is always told where they are."""
    eight_gpus(node)
    node.prolog(7, GPUS, REQUEST)
    assert "export " in node.task_prolog(7, GPUS)

    def one_round(job):
        times = {"python": python(node)[0], "task": launcher(node, "task-prolog", 7)}
        for name in ("prolog", "task-prolog", "task-epilog", "epilog"):
            times[f"no GPU {name}"] = launcher(node, name, job, None)
        return times

    got = interleaved(one_round, 101)
    node.epilog(7, GPUS)
    no_gpu = max(seconds for name, seconds in got.items() if name.startswith("no GPU"))
    return [
        Row("Slowest hook of a job with no GPU, to Python's start", no_gpu, got["python"], 0.3),
        Row("TaskProlog that prints prepared lines, for 8 GPUs", got["task"], got["python"], 0.3),
    ]


def nothing_to_say(node):
    eight_gpus(node, mode="off")  # on simulated GPUs a task is otherwise told where they are
    node.prolog(7, GPUS)
    node.task_prolog(7, GPUS)

    def one_round(_):
        times = {"python": python(node)[0]}
        for name in ("task-prolog", "task-epilog"):
            times[name] = launcher(node, name, 7, SLURM_STEP_ID=0)
        return times

    got = interleaved(one_round, 101)
    node.epilog(7, GPUS)
    slower = max(got["task-prolog"], got["task-epilog"])
    return [Row("Slower task hook with nothing to say", slower, got["python"], 0.3)]


def long_job(node):
    """The long job's files are those of a short one, repeated to 48 hours."""
    eight_gpus(node)
    samples = node.folder / "long.csv"

    def epilog_after(job, long):
        node.prolog(job, GPUS, REQUEST)
        node.wait_for_rows(job, 8)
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

    got = interleaved(one_round, 5)
    return [Row("Epilog after 48 h of samples, against a moment", got["long"], got["short"], 1.2)]


def hanging(node):
    eight_gpus(node, {"timing": "instant"}, deadline=f"{DEADLINE_S}s")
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


PARTS = {
    "gpus": with_gpus,
    "warm": functools.partial(eight_at_once, persistence=True),
    "cold": functools.partial(eight_at_once, persistence=False),
    "shell": no_python,
    "quiet": nothing_to_say,
    "long": long_job,
    "hung": hanging,
    "crowd": crowd,
}


def measure(names):
    for name in names:
        with simulated_node() as node:
            yield from PARTS[name](node)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"{', '.join(sorted(unknown))}: the parts are {', '.join(PARTS)}")
    sys.exit(print_rows(measure(sys.argv[1:] or PARTS)))
