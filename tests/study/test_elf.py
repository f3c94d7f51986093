"""What provenance reads from programs that are unusual or damaged."""

import random
import shutil
import subprocess

import pytest

from gpuhooks.study.provenance import elf
from gpuhooks.study.provenance.libraries import libraries

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture
def build(tmp_path):
    def build(*options):
        command = ["cc", "-xc", "-", "-o", tmp_path / "app", *options]
        subprocess.run(command, input=b"int main(void) { return 0; }", check=True)
        return tmp_path / "app"

    return build


def test_a_static_program_needs_no_library(build):
    path = str(build("-static", "-nostdlib", "-Wl,-emain", "-s"))
    found = elf.summary(path)
    assert (found.type, found.interpreter, found.stripped) == ("executable", None, True)
    assert (found.needed, libraries(path, found)) == ([], [])


def test_the_libraries_of_another_machines_program_are_unknown(build):
    data = bytearray((path := build()).read_bytes())
    data[18:20] = (22).to_bytes(2, "little")  # This is e_machine, and 22 is IBM's S/390.
    path.write_bytes(data)
    found = elf.summary(str(path))
    assert (found.machine, libraries(str(path), found)) == ("22", None)


def test_a_damaged_program_is_read_or_called_damaged(build):
    whole, outcomes = (path := build()).read_bytes(), set()
    for seed in range(200):
        rng, data = random.Random(seed), bytearray(whole)
        for _ in range(20):  # The headers are at the start, and the table of sections at the end.
            data[rng.choice([rng.randrange(4, 1000), -rng.randrange(1, 2000)])] = rng.randrange(256)
        path.write_bytes(data)
        try:
            outcomes.add(type(elf.summary(str(path))))
        except elf.DamagedElf as error:
            outcomes.add(type(error))
    assert outcomes == {elf.ElfSummary, elf.DamagedElf}
