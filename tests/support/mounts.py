"""Disks that fill up or hang, for tests that run as root."""

import contextlib
import os
import subprocess

import pytest


def _mount(*arguments, **options):
    done = subprocess.run(["mount", "-i", *arguments], capture_output=True, text=True, **options)
    if done.returncode:
        pytest.skip(f"can't mount here: {done.stderr}")


@contextlib.contextmanager
def tmpfs(folder):
    """A small disk. Yields a function that remounts it with an option."""
    folder.mkdir(exist_ok=True)
    _mount("-t", "tmpfs", "-o", "size=512k,mode=755", "test", folder)
    try:
        yield lambda option: subprocess.run(
            ["mount", "-o", f"remount,{option}", folder], check=True
        )
    finally:
        subprocess.run(["umount", "-l", folder], check=True)


@contextlib.contextmanager
def without_acls(folder, mode=0o755):
    folder.mkdir(exist_ok=True)
    _mount("-t", "ramfs", "-o", f"mode={mode:o}", "test", folder)
    try:
        yield
    finally:
        subprocess.run(["umount", "-l", folder], check=True)


@contextlib.contextmanager
def bound(source, target):
    _mount("--bind", source, target)
    try:
        yield
    finally:
        subprocess.run(["umount", "-icl", target], check=True)


@contextlib.contextmanager
def hung(folder):
    """A FUSE mount whose server never answers, so that every access blocks until the end."""
    if not os.path.exists("/dev/fuse"):
        pytest.skip("there is no /dev/fuse")
    folder.mkdir(exist_ok=True)
    with open("/dev/fuse", "r+b", buffering=0) as server:
        options = f"fd={server.fileno()},rootmode=40000,user_id=0,group_id=0,allow_other"
        _mount("-c", "-t", "fuse", "-o", options, "test", folder, pass_fds=[server.fileno()])
        try:
            yield
        finally:
            server.close()
            subprocess.run(["umount", "-icl", folder], check=True)
