"""A load for the first visible GPU, which needs only libcuda: load.py SOCKET MIB

It keeps MIB of memory, connects, and says its PID and its number of SMs. For each line "WORK
SECONDS DUTY" it then does that work for that part of the time, and answers with its rate. It ends
when the socket is closed.
"""

import contextlib
import ctypes
import os
import socket
import sys
import time

_SM_COUNT = 16  # a CUdevice_attribute
_THREADS, _BLOCKS_PER_SM = 256, 8
_ROUNDS, _UNROLLED = 4096, 64
_COPY_BYTES = 2**28  # more than any GPU's cache


def _kernel(target, step):
    """It repeats `step`, and stores the results so that the compiler can't leave them out."""
    return f"""
.version 6.5
.target {target}
.address_size 64
.visible .entry spin(.param .u64 out, .param .u32 rounds)
{{
    .reg .pred %more;
    .reg .u32 %left;
    .reg .b32 %halves;
    .reg .u64 %out;
    .reg .f32 %f<5>;
    ld.param.u64 %out, [out];
    ld.param.u32 %left, [rounds];
    mov.u32 %halves, %tid.x;
    cvt.rn.f32.u32 %f4, %halves;
    mov.f32 %f0, %f4;
    mov.f32 %f1, %f4;
    mov.f32 %f2, %f4;
    mov.f32 %f3, %f4;
again:
    {step * _UNROLLED}
    sub.u32 %left, %left, 1;
    setp.ne.u32 %more, %left, 0;
    @%more bra again;
    st.v4.f32 [%out], {{%f0, %f1, %f2, %f3}};
    ret;
}}"""


KERNELS = {
    "fma": _kernel("sm_50", "fma.rn.f32 %f0, %f0, 0fBF7FF000, %f4;\n"),
    "mma": _kernel(
        "sm_75",
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%f0, %f1, %f2, %f3}, {%halves, %halves}, {%halves}, {%f0, %f1, %f2, %f3};\n",
    ),
}


class Work:
    """Each kind of work does a few milliseconds of it, and returns the amount."""

    def __init__(self, mib):
        self._cuda, self._kernels = ctypes.CDLL("libcuda.so.1"), {}
        device, context, sms = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_int()
        self._memory = ctypes.c_uint64()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(device), 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuDeviceGetAttribute", ctypes.byref(sms), _SM_COUNT, device)
        size = ctypes.c_size_t(max(mib * 2**20, 2 * _COPY_BYTES))
        self._call("cuMemAlloc_v2", ctypes.byref(self._memory), size)
        self.sms = sms.value
        self._kernel("fma")

    def arithmetic(self):
        """In TFLOP."""
        blocks = self.sms * _BLOCKS_PER_SM
        self._launch("fma", blocks, _THREADS, _ROUNDS, times=4)
        return 4 * blocks * _THREADS * _ROUNDS * _UNROLLED * 2 / 1e12

    def tensor(self):
        self._launch("mma", self.sms * _BLOCKS_PER_SM, _THREADS, _ROUNDS // 4, times=4)
        return 4

    def copy(self):
        target = ctypes.c_uint64(self._memory.value + _COPY_BYTES)
        for _ in range(64):
            self._call("cuMemcpyDtoD_v2", target, self._memory, ctypes.c_size_t(_COPY_BYTES))
        self._call("cuCtxSynchronize")
        return 64

    def one_thread(self):
        self._launch("fma", 1, 1, _ROUNDS * 32, times=1)
        return 1

    def launches(self):
        """In thousands of kernels, each as short as can be."""
        self._launch("fma", 1, 1, 1, times=500)
        return 0.5

    def rest(self):
        time.sleep(0.02)
        return 0

    def _launch(self, name, blocks, threads, rounds, times):
        kernel, count = self._kernel(name), ctypes.c_uint32(rounds)
        values = (ctypes.c_void_p * 2)(ctypes.addressof(self._memory), ctypes.addressof(count))
        for _ in range(times):
            self._call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, None, values, None)
        self._call("cuCtxSynchronize")

    def _kernel(self, name):
        if name not in self._kernels:
            module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
            self._call("cuModuleLoadData", ctypes.byref(module), KERNELS[name].encode())
            self._call("cuModuleGetFunction", ctypes.byref(kernel), module, b"spin")
            self._kernels[name] = kernel
        return self._kernels[name]

    def _call(self, function, *args):
        if code := getattr(self._cuda, function)(*args):
            self._cuda.cuGetErrorString(code, ctypes.byref(text := ctypes.c_char_p()))
            sys.exit(f"the load's {function}: {text.value.decode() if text.value else code}")


def serve(path, work):
    with socket.socket(socket.AF_UNIX) as link, contextlib.suppress(ConnectionError):
        link.connect(path)
        link.sendall(f"{os.getpid()} {work.sms}\n".encode())
        for line in link.makefile():
            name, seconds, duty = line.split()
            link.sendall(f"{_rate(getattr(work, name), float(seconds), float(duty))}\n".encode())


def _rate(step, seconds, duty):
    """Each step waits for its kernels, so the GPU is idle during the pause that follows."""
    done, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        done += step()
        if duty < 1:
            time.sleep((time.perf_counter() - start - elapsed) * (1 / duty - 1))
    return done / elapsed


if __name__ == "__main__":
    serve(sys.argv[1], Work(int(sys.argv[2])))
