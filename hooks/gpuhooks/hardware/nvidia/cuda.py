"""Just enough of libcuda, through ctypes, to keep some of a GPU's memory."""

from __future__ import annotations

import ctypes
import os
import uuid
from typing import Any

from gpuhooks.system.errors import Failure

OUT_OF_MEMORY = 2
MIB = 2**20


class CudaError(Failure):
    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class Cuda:
    """For a process of its own: it changes the environment, and can't be used after a fork."""

    def __init__(
        self, simulator: str | None, only: str | None = None, order: str = "PCI_BUS_ID"
    ) -> None:
        """The default order is that of NVML and nvidia-smi."""
        os.environ["CUDA_DEVICE_ORDER"] = order
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.pop("CUDA_MPS_PIPE_DIRECTORY", None)
        if only:
            os.environ["CUDA_VISIBLE_DEVICES"] = only
        self._library = _load(simulator)
        self._call("cuInit", 0)

    def gpus(self) -> list[tuple[str, str, int]]:
        count = ctypes.c_int()
        self._call("cuDeviceGetCount", ctypes.byref(count))
        found = []
        for device in map(self._device, range(count.value)):
            name, total = ctypes.create_string_buffer(256), ctypes.c_size_t()
            self._call("cuDeviceGetName", name, len(name), device)
            self._call("cuDeviceTotalMem_v2", ctypes.byref(total), device)
            whole = self._uuid("cuDeviceGetUuid", device)
            # Under MIG only the later call names the slice, and CUDA leaves out the other GPUs.
            later = hasattr(self._library, "cuDeviceGetUuid_v2")
            if later and self._uuid("cuDeviceGetUuid_v2", device) != whole:
                raise Failure("a GPU here is in MIG mode, and holds are for whole GPUs")
            found.append((f"GPU-{whole}", name.value.decode(errors="replace"), total.value // MIB))
        return found

    def reserve(self, mib: int) -> None:
        context, address = ctypes.c_void_p(), ctypes.c_uint64()
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        try:
            self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device(0))
            self._call("cuCtxSetCurrent", context)
            self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
            self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(mib * MIB))
        except CudaError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            left = f"only {free.value // MIB:,} MiB are" if total.value else "no memory is"
            raise Failure(f"{left} free; ask for less, or see who has it in nvidia-smi") from None

    def _device(self, ordinal: int) -> ctypes.c_int:
        self._call("cuDeviceGet", ctypes.byref(device := ctypes.c_int()), ordinal)
        return device

    def _uuid(self, function: str, device: ctypes.c_int) -> uuid.UUID:
        self._call(function, raw := ctypes.create_string_buffer(16), device)
        return uuid.UUID(bytes=raw.raw)

    def _call(self, function: str, *args: object) -> None:
        if code := getattr(self._library, function)(*args):
            self._library.cuGetErrorString(code, ctypes.byref(text := ctypes.c_char_p()))
            said = text.value.decode(errors="replace") if text.value else f"error {code}"
            raise CudaError(f"{function}: {said}", code)


def _load(simulator: str | None) -> Any:
    if simulator:
        from gpuhooks.hardware.simulator.cuda import Library

        return Library(simulator)
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Failure(f"no usable NVIDIA driver ({error})") from None
