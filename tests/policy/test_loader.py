"""Every command and the hooks get the config from one loader, and so give one answer."""

import json

import pytest

STRICTER = [{"match": {}, "allow": {"clock": [345, 900]}}]
REQUEST = ("--gpu-clock", "1320", "--gpus", "1")


@pytest.mark.parametrize("named", [False, True])
def test_with_an_untrusted_file_all_go_by_the_last_good_one(node, named):
    node.prolog(6, "3")
    node.configure(rules=STRICTER, mode="enforce")
    node.config_path.chmod(0o664)
    where = ("--config", node.config_path) if named else ()
    node.prolog(7, "0", "gpu-clock=1320")
    assert node.changed() == {0: {"clock": [1320, 1320]}}
    explained = node.cli("explain", *REQUEST, *where)
    assert "The job would run" in explained.stdout
    for command in ("explain", "status", "devices", "jobs"):
        assert "keeping to the last good config" in node.cli(command, *where).stderr
    report = json.loads(
        node.cli("run", "--json", *where, "--gpus=0", "--gpu-clock=1320", "true").stdout
    )
    assert report["config_sha256"] == node.report(7)["config_sha256"]


def test_with_no_last_good_one_at_hand_explain_gives_no_answer_and_readers_go_on(node):
    node.config_path.chmod(0o664)
    for command in (("explain", *REQUEST), ("run", "true")):
        done = node.cli(*command, check=False)
        assert (done.returncode, done.stdout) == (2, "")
        assert "is not trusted" in done.stderr
    devices = node.cli("devices")
    assert ("simulated" in devices.stdout, "the hooks do not use" in devices.stderr) == (True, True)


def test_a_draft_is_explained_as_it_is_written(node):
    node.prolog(6, "3")
    draft = node.folder / "draft.yaml"
    draft.write_text(json.dumps(node.config | {"rules": STRICTER}))
    draft.chmod(0o664)
    done = node.cli("explain", "--config", draft, *REQUEST, check=False)
    assert (done.returncode, "would stop" in done.stdout) == (1, True)
    assert "the hooks do not use such a file" in done.stderr


def test_no_command_makes_a_file_the_last_good_one(node):
    node.prolog(6, "3")
    node.configure(rules=STRICTER)
    node.cli("explain", *REQUEST, check=False)
    node.config_path.write_text("rules: [{")
    node.prolog(7, "0", "gpu-clock=1320")
    assert node.changed() == {0: {"clock": [1320, 1320]}}


def test_a_broken_config_is_not_taken_for_one_without_an_archive(node):
    node.config_path.write_text("rules: [{")
    said = node.cli("report", 7, check=False).stderr
    assert ("must correct" in said, "with no archive" in said) == (True, False)
