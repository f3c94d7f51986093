"""Reads and writes the driver's files. Its error numbers become our types here."""

from __future__ import annotations

import errno
import os

from gpuhooks.hardware import errors
from gpuhooks.hardware.device import AMDGPU_DEVICES

KFD = "/sys/class/kfd/kfd"
MIB = 2**20
_MOST_BYTES = 2**14

_ERRORS: dict[int, type[errors.DriverError]] = {
    errno.ENOENT: errors.NotSupported,
    errno.EOPNOTSUPP: errors.NotSupported,
    errno.EINVAL: errors.Rejected,
    errno.EACCES: errors.NotPermitted,
    errno.EROFS: errors.NotPermitted,
    errno.ENODEV: errors.Lost,
    errno.ETIME: errors.DriverTimedOut,
    errno.ETIMEDOUT: errors.DriverTimedOut,
}


class Sysfs:
    """All that the backend asks of the kernel. The simulator stands in for it."""

    def __init__(self, root: str = "") -> None:
        self._root = root

    def read(self, path: str) -> bytes:
        """In one read, since the driver makes the text anew for each."""
        fd = os.open(self._root + path, os.O_RDONLY)
        try:
            return os.read(fd, _MOST_BYTES)
        finally:
            os.close(fd)

    def write(self, path: str, text: str) -> None:
        fd = os.open(self._root + path, os.O_WRONLY)
        try:
            os.write(fd, text.encode())
        finally:
            os.close(fd)

    def names(self, path: str) -> list[str]:
        """Empty if there is no such folder."""
        try:
            return os.listdir(self._root + path)
        except OSError:
            return []


def whole_number(text: str, base: int = 10) -> int | None:
    try:
        number = int(text, base)
    except ValueError:
        return None
    return number if 0 <= number < 2**64 else None


class PciDevice:
    """The folder of one die or socket. A name that starts with `hwmon/` is one of its sensors."""

    def __init__(self, sysfs: Sysfs, address: str) -> None:
        self.sysfs, self.address = sysfs, address
        self._folder = f"{AMDGPU_DEVICES}/{address}"
        self._hwmon: str | None = None

    def _path(self, name: str) -> str:
        if not name.startswith("hwmon/"):
            return f"{self._folder}/{name}"
        self._hwmon = self._hwmon or min(self.names("hwmon"), default=None)
        return f"{self._folder}/hwmon/{self._hwmon}/{name.removeprefix('hwmon/')}"

    def names(self, folder: str) -> list[str]:
        return self.sysfs.names(f"{self._folder}/{folder}")

    def read(self, name: str) -> bytes:
        hwmon = self._hwmon
        try:
            return self.sysfs.read(self._path(name))
        except OSError as cause:
            if hwmon and cause.errno == errno.ENOENT and hwmon not in self.names("hwmon"):
                self._hwmon = None  # a reload of the driver numbers them anew
                return self.read(name)
            raise self._error(name, cause) from None

    def text(self, name: str) -> str:
        return self.read(name).decode("ascii", "replace").strip()

    def optional(self, name: str) -> str:
        """Empty if this GPU has no such value. Any other failure is raised."""
        try:
            return self.text(name)
        except errors.Rejected:
            return ""

    def number(self, name: str, base: int = 10) -> int | None:
        return whole_number(self.optional(name), base)

    def write(self, name: str, text: str) -> None:
        try:
            self.sysfs.write(self._path(name), text)
        except OSError as cause:
            raise self._error(f"writing '{text.strip()}' to {name}", cause) from None

    def _error(self, what: str, cause: OSError) -> errors.DriverError:
        if cause.errno == errno.ENOENT and self.address not in self.sysfs.names(AMDGPU_DEVICES):
            return errors.Lost(f"amdgpu no longer has {self.address}")
        # During a reset the driver refuses even root, with one of these by the kernel's age.
        is_reset = cause.errno in (errno.EPERM, errno.EBUSY)
        why = "the GPU is being reset" if is_reset else cause.strerror
        return _ERRORS.get(cause.errno or 0, errors.DriverError)(f"{what} of {self.address}: {why}")
