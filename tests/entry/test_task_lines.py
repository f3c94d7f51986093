"""The TaskProlog's shell and its Python tell a task the same, whatever the verdict."""

import os
import random
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from gpuhooks.node.control import verdict as verdicts
from gpuhooks.node.control.verdict import Numbered, Verdict
from gpuhooks.system import schema
from support.container import SHELLS, find_shell
from support.site import as_user

USER = "nobody" if os.geteuid() == 0 else None  # root can open any device
PIPES = "CUDA_MPS_PIPE_DIRECTORY"
ROCR, HIP, CUDA = (f"{runtime}_VISIBLE_DEVICES" for runtime in ("ROCR", "HIP", "CUDA"))
TEXTS = [
    "plain", "", " ", "  two  blanks ", "$(touch planted)", "`touch planted`", "${HOME}", "*", "?",
    "a|b", "'", '"', '",', "\\", "\\c", "\\0101", "\\n", "%s%b%", "\nexport PLANTED=1", "\r\x1b[0m",
    "\0", "é漢\U0001f600", "\udcff", '"end"]}', ',"quiet":true,', '"state":"refused"', "-n", "7",
]  # fmt: skip


@dataclass
class Case:
    """A job on a node, and some tasks with the GPUs that each really has."""

    verdicts: list = field(default_factory=list)
    files: list = field(default_factory=list)
    tasks: list = field(default_factory=list)


def text(rng):
    return "".join(rng.choices(TEXTS, k=rng.randint(1, 3)))


def texts(rng, chance):
    return [text(rng) for _ in range(rng.randint(1, 3))] if rng.random() < chance else []


def make_case(rng, node):
    count = rng.choice([1, 4, 4, 12])
    uuids = [f"GPU-{rng.getrandbits(64):016x}" for _ in range(count)]
    folder = rng.choice(["dev", "d é|v\\$x"])
    case = Case(files=[node.folder / folder / f"gpu{n}" for n in range(count)])
    free = rng.sample(range(count), rng.randint(1, count))
    cut = rng.randint(1, len(free)) if rng.random() < 0.3 else len(free)
    components = [sorted(part) for part in (free[:cut], free[cut:]) if part]
    is_dynamic, confines = rng.random() < 0.2, rng.random() < 0.6
    for at, own in enumerate(components):
        mps = f"/{text(rng).encode(errors='replace').decode()}/run/gpuhooks/n1/mps"
        shared = {"GPUHOOKS_MPS": mps, "CUDA_VISIBLE_DEVICES": uuids[own[0]]}
        exports = rng.choice([{}, {}, {PIPES: f"{mps}/7"}, {PIPES: f"{mps}/x", **shared}])
        if rng.random() < 0.5:
            exports |= {"GPUHOOKS_ROOT": f"/{text(rng)}", "GPUHOOKS_SIMULATOR": f"/{text(rng)}"}
        known = [n in own or not is_dynamic for n in range(count)]
        refusals = texts(rng, 0.1)
        state = "refused" if refusals else rng.choices(["ready", "pending"], [9, 1])[0]
        made = Verdict(
            1, state, rng.random() < 0.5, 0, f"{node.layout().drop}/7.{at}", refusals,
            texts(rng, 0.4), texts(rng, 0.4),
            [Numbered(u, str(f)) if k else Numbered(None, None)
             for u, f, k in zip(uuids, case.files, known)],
            own, [uuids[n] for n in own], [uuids[n] for n in own if rng.random() < 0.3],
            exports, rng.random() < 0.3,
        )  # fmt: skip
        case.verdicts.append(made)
    for _ in range(3):
        own = rng.choice(components)
        case.tasks.append(make_task(rng, own, confines, count))
    return case


def make_task(rng, own, confines, count):
    """Slurm's variables, and the positions that the task has and that it can open."""
    step = rng.choice([None, "0", "1"])
    has = sorted(rng.sample(own, rng.randint(0, len(own)))) if step else own
    listed = ",".join(map(str, has))
    names = ",".join(map(str, range(len(has)))) if confines else listed
    env = {
        "SLURM_STEP_ID": step,
        "SLURM_JOB_GPUS": ",".join(map(str, own)),
        "SLURM_STEP_GPUS": (step and listed) or None,
        "CUDA_VISIBLE_DEVICES": names if has and rng.random() < 0.9 else None,
        "SLURM_PROCID": rng.choice([None, "0", "1"]),
        "GPUHOOKS_TOLD": rng.choice([None, None, "6:,0a0a0a0a", "7:,0a0a0a0a", "*"]),
        "GPUHOOKS_GPUS": rng.choice([None, None, ""]),
        PIPES: rng.choice([None, None, "/tmp/own", "/run/gpuhooks/n1/mps/6"]),
        "SLURM_GPU_FREQ": rng.choice([None, None, "low"]),
        "SLURMD_TRES_FREQ": rng.choice([None, None, "gpu:low", "other"]),
    }
    return env, has, has if confines else range(count)


def play(node, case, command, dumps):
    """Run the case's tasks in turn. Return what each was told, and the files that they left."""
    layout = node.layout()
    for folder in (layout.verdicts, layout.drop):
        shutil.rmtree(folder, ignore_errors=True)
    layout.create()
    for at, verdict in enumerate(case.verdicts):
        Path(layout.verdicts, f"7.7.{at}").write_text(dumps(verdict))
        os.mkdir(verdict.drop)
        os.chmod(verdict.drop, 0o777)
    case.files[0].parent.mkdir(exist_ok=True)
    told = []
    for variables, _, can_open in case.tasks:
        for position, file in enumerate(case.files):
            file.touch()
            file.chmod(0o644 if position in can_open else 0)
        env = {**node.variables(7, **variables), "PATH": "/nowhere"}
        done = subprocess.run(
            command, env=env, cwd=case.verdicts[0].drop, stdout=subprocess.PIPE, **as_user(USER)
        )
        lines = done.stdout.decode().split("\n")
        printed = [line for line in lines if line.startswith("print ")]
        told.append((done.returncode, printed, sorted(set(lines) - set(printed))))
    return told, sorted(Path(layout.drop).glob("*/*"))


def without_python(node, shell):
    launcher = node.folder / "shell-only"
    text = (node.hooks / "task-prolog").read_text()
    launcher.write_text(text.replace("\npython=", "\npython=/gone"))
    assert launcher.read_text() != text
    return [find_shell(shell), *["sh"] * (shell == "busybox"), launcher]


def by_python(node, case):
    """Without the prepared lines, as an earlier release wrote it, a verdict goes to Python."""
    return play(node, case, [node.hooks / "task-prolog"], schema.dumps)


def by_shell(node, case, shell):
    return play(node, case, without_python(node, shell), lambda v: verdicts.dumps(v, "n1"))


SEEDS = range(int(os.environ.get("GPUHOOKS_TASK_SEEDS", "40")))


def test_each_shell_gives_the_lines_that_python_gives(node):
    seen = set()
    for seed in SEEDS:
        case = make_case(random.Random(seed), node)
        wanted = by_python(node, case)
        for shell in SHELLS:
            assert by_shell(node, case, shell) == wanted, (seed, shell)
        lines = [line for _, printed, rest in wanted[0] for line in printed + rest]
        seen |= {line.partition("=")[0][:31] for line in lines}
        assert not [path for path in wanted[1] if "planted" in path.name]
    assert seen >= {
        "export CUDA_VISIBLE_DEVICES", f"export {PIPES}", "export GPUHOOKS_MPS", f"unset {PIPES}",
        "export GPUHOOKS_TOLD", "print gpuhooks: stopping the jo",
        "print gpuhooks: --gpu-freq conf",
    }  # fmt: skip
    assert "export PLANTED" not in seen


@pytest.mark.parametrize("devices", ["all", "its own", "none"])
def test_a_task_is_shown_what_it_has_whichever_devices_its_container_has(node, devices):
    for seed in SEEDS:
        case = make_case(rng := random.Random(seed), node)
        for verdict in case.verdicts:
            verdict.state, verdict.refusals = "ready", []
            verdict.exports = {"GPUHOOKS_SIMULATOR": "/"}
        env, has, _ = case.tasks[0]
        case.tasks[1:] = []
        for verdict in case.verdicts:
            for position, device in enumerate(verdict.numbering):
                if device.file and (
                    devices == "none" or (devices != "all" and position not in has)
                ):
                    device.file += ".absent"
        uuids = [v.numbering[n].uuid for v in case.verdicts for n in has if n in v.positions]
        hidden = [uuid for verdict in case.verdicts for uuid in verdict.hidden]
        shown = ",".join(uuid for uuid in uuids if uuid not in hidden)
        (((_, _, lines),), _) = by_shell(node, case, rng.choice(SHELLS))
        assert (f"export GPUHOOKS_GPUS={shown}" in lines) or not (has or shown), (seed, env)
        if set(uuids) & set(hidden):
            assert f"export CUDA_VISIBLE_DEVICES={shown}" in lines, (seed, env)


def as_amd(rng, case):
    """ROCm has an order of its own, and may have a GPU that Slurm does not hand out."""
    order = rng.sample([*range(len(case.files)), None], len(case.files) + 1)
    for verdict in case.verdicts:
        verdict.state, verdict.refusals, verdict.exports = "ready", [], {}
        verdict.runtime = [
            Numbered(
                verdict.numbering[n].uuid if n in verdict.positions else None,
                "/dev/null" if n is None else str(case.files[n]),
            )
            for n in order
        ]
    for env, _, _ in case.tasks:
        env[ROCR] = env[CUDA]
        env["GPU_DEVICE_ORDINAL"] = rng.choice([None, env[ROCR]])
        env[HIP] = rng.choice([None, None, "1"])
        if env[ROCR]:  # Under AutoDetect=rsmi it is not Slurm's, but may be the user's.
            env[CUDA] = rng.choice([None, env[ROCR], "3"])
    return order


@pytest.mark.root
def test_on_amd_the_variables_together_leave_just_the_gpus_that_are_not_hidden(node):
    restricted = 0
    for seed in SEEDS[: len(SEEDS) // 3]:
        case = make_case(rng := random.Random(seed), node)
        order = as_amd(rng, case)
        wanted = by_python(node, case)
        for shell in SHELLS:
            assert by_shell(node, case, shell) == wanted, (seed, shell)
        for (env, has, can_open), (_, _, lines) in zip(case.tasks, wanted[0]):
            hidden = [
                n for v in case.verdicts for n in v.positions if v.numbering[n].uuid in v.hidden
            ]
            if not set(has) & set(hidden):
                continue
            restricted += 1
            env = env | dict(x[7:].split("=", 1) for x in lines if x.startswith("export "))
            usable = [n for n in order if n is None or n in can_open]
            left = [usable[int(number)] for number in env[ROCR].split(",") if number]
            assert left == [n for n in has if n not in hidden], (seed, env)
            for name in (HIP, CUDA, "GPU_DEVICE_ORDINAL"):
                assert env[name] in (None, ",".join(map(str, range(len(left))))), (seed, env)
    assert restricted > 5


def test_any_value_of_a_users_variables_stays_text(node):
    rng = random.Random(0)
    for seed in SEEDS[:15]:
        case = make_case(random.Random(seed), node)
        uuid = case.verdicts[0].allocated[0]
        for env, _, _ in case.tasks:
            for name in rng.sample(sorted(set(env) - {"SLURM_STEP_ID"}), 3):
                words = rng.choices([*TEXTS, "0", "1", "2", uuid], k=rng.randint(1, 3))
                env[name] = ",".join(words).replace("\0", "")
        wanted = by_python(node, case)
        assert by_shell(node, case, "dash") == by_shell(node, case, "bash") == wanted, seed
        assert not [path for path in by_shell(node, case, "busybox")[1] if "planted" in path.name]
