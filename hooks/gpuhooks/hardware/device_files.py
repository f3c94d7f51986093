"""Which GPU or MIG slice a device file stands for."""

from __future__ import annotations

import functools
import os
import re
import stat

from gpuhooks.hardware.device import MigDevice

MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"

_NVIDIA_MAJOR, _DRM_MAJOR = 195, 226
_FIRST_RENDER_MINOR = 128  # those below are for displays
_FIRST_CONTROL_MINOR = 254  # nvidia-modeset, then nvidiactl
_OTHER_VENDORS = re.compile(r"(renderD|card|accel|neuron|hl)[0-9]+|kfd")


def gpu_minor(path: str, vendor: str = "nvidia") -> int | None:
    major, minor = _device_number(path) or (0, 0)
    if vendor == "amd":
        if major == _DRM_MAJOR:
            return minor if minor >= _FIRST_RENDER_MINOR else None
        match = re.fullmatch(r"renderD([0-9]{1,6})", os.path.basename(path))
        return int(match[1]) if match else None
    if major == _NVIDIA_MAJOR:
        return minor if minor < _FIRST_CONTROL_MINOR else None
    match = re.fullmatch(r"nvidia([0-9]{1,3})", os.path.basename(path))
    return int(match[1]) if match else None


def is_mig_cap(path: str) -> bool:
    return os.path.basename(path).startswith("nvidia-cap")


def is_foreign(path: str, vendor: str = "nvidia") -> bool:
    """Whether the file is plainly not one of this vendor's."""
    name, number = os.path.basename(path), _device_number(path)
    if vendor == "amd":
        is_drm = bool(number and number[0] == _DRM_MAJOR)
        return not (is_drm or name.startswith(("renderD", "card", "kfd")))
    if number:
        return number[0] != _NVIDIA_MAJOR and not name.startswith("nvidia")
    return bool(_OTHER_VENDORS.fullmatch(name))


def mig_files(minor: int, mig: MigDevice, table: str = MIG_MINORS) -> list[str]:
    """The files that open a slice: its GPU's, its GPU instance's and its compute instance's."""
    gi, ci = mig.gpu_instance_id, mig.compute_instance_id
    caps = _cap_minors(table)
    # Where the driver's table is hidden, as in a container, its layout is still the same: from
    # minor 3, each GPU has 15 GPU instances, each followed by 8 compute instances.
    gi_cap = caps.get(f"gpu{minor}/gi{gi}/access", str(3 + 135 * minor + 9 * gi))
    ci_cap = caps.get(f"gpu{minor}/gi{gi}/ci{ci}/access", str(int(gi_cap) + 1 + ci))
    return [f"/dev/nvidia{minor}", *(f"/dev/nvidia-caps/nvidia-cap{n}" for n in (gi_cap, ci_cap))]


@functools.cache
def _cap_minors(table: str) -> dict[str, str]:
    try:
        with open(table, encoding="ascii", errors="replace") as file:
            return dict(re.findall(r"^(\S+) +([0-9]+)$", file.read(), re.MULTILINE))
    except OSError:
        return {}


def _device_number(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    if not stat.S_ISCHR(status.st_mode):
        return None
    return os.major(status.st_rdev), os.minor(status.st_rdev)
