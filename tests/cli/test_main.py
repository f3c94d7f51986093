"""What all commands share: help, errors, pipes, Ctrl-C, colour and tables."""

import contextlib
import fcntl
import json
import os
import pty
import re
import shlex
import signal
import struct
import subprocess
import sys
import termios

import pytest

from gpuhooks import __version__
from gpuhooks.cli import parser
from gpuhooks.cli.main import main
from gpuhooks.system.text import table
from support.site import until

GPUHOOKS = (sys.executable, "-m", "gpuhooks")


def commands_in(example):
    """Each call of gpuhooks, up to the shell's next operator."""
    for line in example.replace("\\\n", " ").splitlines():
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        for part in re.split(r"\0[|;&<>()]+(?=\0|$)", "\0" + "\0".join(words)):
            argv = part.split("\0")
            yield from (argv[at + 1 :] for at, word in enumerate(argv) if word == "gpuhooks")


@contextlib.contextmanager
def terminal(columns):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    with open(ours, "rb", buffering=0) as screen, open(theirs, "w") as stream:
        yield screen, stream


def on_terminal(argv, columns=80):
    with terminal(columns) as (screen, stream):
        with contextlib.redirect_stdout(stream):
            main(argv)
        print("END", file=stream, flush=True)
        shown = b""
        while not shown.endswith(b"END\r\n"):
            shown += screen.read(2**16)
    return shown.decode().removesuffix("END\r\n").replace("\r\n", "\n")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("NO_COLOR", "COLUMNS", "PYTHONUNBUFFERED"):
        monkeypatch.delenv(name, raising=False)


def test_every_command_shows_an_example_of_itself_that_parses(capsys):
    commands = list(parser.build().walk())[1:]
    assert {command.prog.split()[1] for command in commands} == set(parser.COMMANDS)
    for command in commands:
        assert main([*command.prog.split()[1:], "--help"]) == 0
        shown = re.split(r"\nexamples?:\n", capsys.readouterr().out)[1:]
        assert shown, f"{command.prog} has no example"
        used = [parser.parse(argv).parser.prog for argv in commands_in(shown[0])]
        assert any(prog.startswith(command.prog) for prog in used), command.prog


def test_version(capsys):
    assert (main(["--version"]), capsys.readouterr().out) == (0, f"gpuhooks {__version__}\n")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("", "COMMAND; see `gpuhooks --help`"),
        ("reprot 7", "'reprot': did you mean report?"),
        ("xyz", "'xyz'; see `gpuhooks --help`"),
        ("status --jsno", "there is no option --jsno: did you mean --json?"),
        ("status --hlep", "there is no option --hlep: did you mean --help?"),
        ("status --confg=x", "there is no option --confg=x: did you mean --config?"),
        ("export 7 --outptu x", "there is no option --outptu: did you mean --output?"),
        ("run --gpu-clok=1320", "there is no option --gpu-clok=1320: did you mean --gpu-clock?"),
        ("status 'a\nb'", "a\\x0ab; see `gpuhooks status --help`"),
        ("jobs -n many", "-n: 'many' is not a whole number; see `gpuhooks jobs --help`"),
        ("setup", "DIR; see `gpuhooks setup --help`"),
        ("sweep report --nonsense 7", "see `gpuhooks sweep report --help`"),
        ("status --node ../n1", "'../n1' is not a node's name; see `gpuhooks status --help`"),
        ("status --root /dev/null", "/dev/null is not a folder; see `gpuhooks status --help`"),
        ("devices --config /no/such", "/no/such: no such file"),
    ],
)
def test_a_mistake_is_one_line_with_the_remedy(capsys, line, said):
    assert main(shlex.split(line)) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("gpuhooks: ") and err.endswith(f"{said}\n")


@pytest.mark.parametrize(
    "argv, said",
    [
        (["setup", ""], "'' is not a folder"),
        (["setup", __file__], "is not a folder"),
        (["status", "--config", "a\n\x1b[31mb"], r"a\x0a\x1b[31mb: no such file"),
    ],
)
def test_a_bad_path_is_one_plain_line(capsys, monkeypatch, tmp_path, argv, said):
    monkeypatch.chdir(tmp_path)
    assert main(argv) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line and os.listdir(tmp_path) == []


@pytest.mark.parametrize("argv", [["status", "--help"], ["devices", "--simulate=1xh100", "--json"]])
def test_a_closed_pipe_is_quiet_and_a_full_disk_is_not(argv):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as closed, open("/dev/full", "w") as full:
        quiet, loud = (
            subprocess.run([*GPUHOOKS, *argv], stdout=out, stderr=subprocess.PIPE, text=True)
            for out in (closed, full)
        )
    assert (quiet.returncode, quiet.stderr) == (0, "")
    assert (loud.returncode, loud.stderr.count("\n"), "No space" in loud.stderr) == (1, 1, True)


def test_closed_standard_streams_count_as_empty():
    script = f"{shlex.join(GPUHOOKS)} devices -f - <&- >&-"
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr


def test_ctrl_c_is_130():
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*GPUHOOKS, "devices", "-f", "-"],
        **pipes,
    ) as process:
        process.stdin.write(b"#")
        process.stdin.flush()
        until(lambda: not any(fcntl.ioctl(process.stdin, termios.FIONREAD, bytes(4))), "its read")
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (130, b"")


def test_colour_is_only_for_a_terminal_and_never_with_no_color(tmp_path, monkeypatch, capsys):
    (config := tmp_path / "gpuhooks.yaml").write_text("mode: enforce")
    refused = ["explain", f"--config={config}", "--simulate=1xh100", "--gpu-clock=1320"]
    assert "\x1b[31mRefusal:" in on_terminal(refused)
    assert main(refused) == 1
    plain = capsys.readouterr().out
    assert "\x1b" not in plain
    monkeypatch.setenv("NO_COLOR", "1")
    assert on_terminal(refused) == plain


def test_a_table_fits_the_terminal_and_is_whole_in_a_pipe(capsys):
    devices = ["devices", "--simulate=2xh100"]
    main([*devices, "--json"])
    uuids = [gpu["uuid"] for gpu in json.loads(capsys.readouterr().out)]
    main(devices)
    piped = capsys.readouterr().out
    assert all(uuid in piped for uuid in uuids)
    assert on_terminal(devices, 200) == piped
    for columns in (40, 80, 120):
        shown = on_terminal(devices, columns)
        assert max(map(len, shown.splitlines())) <= columns
        assert shown.count("(simulated)") == shown.count("81559 MiB") == 2
        assert all(uuid[:11] in shown for uuid in uuids)


def test_wide_characters_are_aligned_and_numbers_are_never_cut():
    assert table([["模型", 1], ["abcde", 2]]) == ["模型   1", "abcde  2"]
    with terminal(60) as (_, stream), contextlib.redirect_stdout(stream):
        (line,) = table([["模" * 40, "1" * 30]], right=[1])
    assert line == f"{'模' * 6}...{'模' * 6}   {'1' * 30}"


def test_the_shared_modules_import_nothing_slow():
    code = (
        "import sys; before = set(sys.modules); from gpuhooks.cli import common, main, parser;"
        "parser.build([]); print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    slow = {"dataclasses", "json", "psutil", "shutil", "subprocess", "tempfile", "typing", "yaml"}
    assert slow.isdisjoint(loaded)


def test_setup_and_recover_speak_json(node):
    lines = json.loads(node.cli("setup", node.hooks, "--json").stdout)
    assert [f"{key}={value}" for key, value in lines.items()] == node.conf_lines.splitlines()
    assert json.loads(node.cli("recover", "--json").stdout) == {
        "node": "n1",
        "ok": True,
        "messages": [],
    }
