"""Every benchmark that needs no GPU. Exits 1 if a figure is over its limit.

python benchmarks/run.py [hooks] [health] [sampler] [ps] [processes] [records] [wide] [streams]
[usage] [api]
"""

import subprocess
import sys
from pathlib import Path

NAMES = (
    "hooks",
    "health",
    "sampler",
    "ps",
    "processes",
    "records",
    "wide",
    "streams",
    "usage",
    "api",
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"there is no benchmark {min(unknown)}: choose from {', '.join(NAMES)}")
print("The GPUs are simulated. Figures are medians, and need an idle machine.")
missed = []
for name in sys.argv[1:] or NAMES:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")]).returncode:
        missed.append(name)
sys.exit(f"\nMissed or failed: {', '.join(missed)}" if missed else 0)
