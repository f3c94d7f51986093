"""Checks gpuhooks on one idle GPU, in about six minutes. It changes no setting.

It exits 1 if a check fails, and 2 if there is no GPU that it can use.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

try:
    from . import (
        aftermath,
        figures,
        findings,
        hold,
        launchers,
        mps,
        recovery,
        sampler,
        speed,
        table,
    )
    from .gpu import Gpu, Unusable
    from .node import OBSERVE, Node, until
except ModuleNotFoundError as error:
    print(f"check-gpu: {sys.executable} lacks the module {error.name}", file=sys.stderr)
    sys.exit(2)

SUBJECTS = {
    module.__name__.rpartition(".")[2]: module
    for module in (launchers, figures, recovery, findings, hold, sampler, speed, mps)
}


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check_gpu", description=__doc__)
    parser.add_argument("subjects", nargs="*", help=f"any of: {' '.join(SUBJECTS)} (default: all)")
    parser.add_argument(
        "--gpu",
        default=os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0] or "0",
        help="its number in nvidia-smi or its UUID (default: the first that is visible)",
    )
    parser.add_argument("--keep", metavar="FILE", help="save records and logs in FILE.tar.gz")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.subjects if name not in SUBJECTS]:
        parser.error(f"there is no subject {unknown[0]}: choose from {', '.join(SUBJECTS)}")
    return args


def run_subject(subject, node, gpu):
    checks = []
    try:
        if not until(lambda: not gpu.why_busy(), 5):
            raise table.Failed(gpu.why_busy())
        for check in subject.check(node, gpu):
            checks.append(check)
    except table.Skip as why:
        checks.append(table.skipped("all", why))
    except table.Failed as why:
        checks.append(table.failed("the rest", why))
    except Exception as error:  # the other subjects still have something to say
        traceback.print_exc()
        checks.append(table.failed("the rest", repr(error)))
    return checks


def run(names, gpu, folder):
    results, nodes, outstayed, settings = {}, [], 0, gpu.settings()
    for name in names:
        print(f"check-gpu: {name}", file=sys.stderr, flush=True)
        (folder / name).mkdir()
        nodes.append(node := Node(folder / name, gpu, getattr(SUBJECTS[name], "CONFIG", OBSERVE)))
        try:
            results[name] = run_subject(SUBJECTS[name], node, gpu)
        finally:
            outstayed += node.close()
    results["after"] = list(aftermath.check(nodes, gpu, settings, outstayed))
    return results


def main(argv=None):
    args, began = parse(argv), time.monotonic()
    try:
        gpu = Gpu(args.gpu)
        if why := gpu.why_busy():
            raise Unusable(f"{why}: choose an idle GPU with --gpu")
    except Unusable as why:
        print("check-gpu:", *str(why).split(), file=sys.stderr)
        return 2
    os.umask(0o022)  # gpuhooks trusts no config that others can write
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # so that the jobs are ended in order
    # In memory, as /run is, and short enough for the paths of sockets.
    place = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/var/tmp"
    with tempfile.TemporaryDirectory(prefix="check-gpu-", dir=place) as folder:
        results = run(dict.fromkeys(args.subjects or SUBJECTS), gpu, Path(folder))
        print(*table.lines(results), sep="\n")
        verdicts = [check.result.partition(":")[0] for each in results.values() for check in each]
        passed, failed, skipped = map(verdicts.count, (table.PASS, table.FAIL, "skipped"))
        print(
            f"\n{passed} passed, {failed} failed and {skipped} skipped "
            f"in {time.monotonic() - began:.0f} s, as uid {os.getuid()}, "
            f"on GPU {gpu.index}: {gpu.name}, driver {gpu.driver}"
        )
        if args.keep:
            shutil.make_archive(args.keep, "gztar", folder)
    return int(failed > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
