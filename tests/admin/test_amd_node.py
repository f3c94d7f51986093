"""The commands on a node whose GPUs are AMD's."""

import json

import pytest

from support.site import AMD_ALLOW

ENV = ("sh", "-c", "echo $ROCR_VISIBLE_DEVICES/$HIP_VISIBLE_DEVICES/$CUDA_VISIBLE_DEVICES")


def explain(cli, tmp_path, gpus, *options, status=0, **keys):
    config = tmp_path / "gpuhooks.yaml"
    rules = [{"match": {}, "allow": AMD_ALLOW}]
    config.write_text(json.dumps({"version": 1, "mode": "enforce", "rules": rules, **keys}))
    return cli("explain", "--config", config, "--simulate", gpus, *options, status=status).out


@pytest.mark.parametrize(
    ("option", "why"),
    [
        ("--gpu-mps", "MPS is NVIDIA's"),
        ("--gpu-clock=auto", "find the best fixed clock"),
        ("--gpu-mem-clock=high", "has no memory clock that can be set"),
        ("--gpu-compute-mode=exclusive", "has no compute mode"),
        ("--gpu-power=600", "is 1-560 W"),
    ],
)
def test_what_the_gpu_can_not_do_is_refused_in_plain_words(cli, tmp_path, option, why):
    assert why in explain(cli, tmp_path, "2xmi250x", option, status=1)


@pytest.mark.parametrize(
    ("gpus", "option", "is_set", "notice"),
    [
        ("2xmi250x", "--gpu-clock=high", "clock 500-1700 MHz", "a ceiling of 1700 MHz"),
        ("2xmi250x", "--gpu-clock=low", "clock 500-505 MHz", "a ceiling of 505 MHz"),
        ("2xmi250x", "--gpu-clock=900-1200", "clock 900-1200 MHz", None),
        ("2xmi250x", "--gpu-power=33%", "power 184 W", "184 W for the 2 dies"),
        ("2xmi250x", "--gpu-compute-mode=default", "nothing", None),
        ("mi210", "--gpu-power=200", "power 200 W", None),
        ("4xmi300a", "--gpu-power=400", "power 400 W", "with its CPU cores"),
    ],
)
def test_what_it_can_do_otherwise_is_adapted(cli, tmp_path, gpus, option, is_set, notice):
    page = explain(cli, tmp_path, gpus, option)
    assert f"set       {is_set}\n" in page
    assert notice in page if notice else "Notice" not in page


def test_a_hidden_die_shares_the_cap_and_dies_with_other_rules_get_none(cli, tmp_path):
    filters = {"second": {"devices": [1]}}
    page = explain(
        cli, tmp_path, "2xmi250x", "--gpu-filter=second", "--gpu-power=400", filters=filters
    )
    assert page.count("set       power 400 W") == 2
    rules = [{"match": {"devices": "second"}, "defaults": {"power": 300}}, {"match": {}}]
    page = explain(cli, tmp_path, "2xmi250x", filters=filters, rules=rules)
    assert page.count("set       nothing") == 2 and "rules differ among the 2 dies" in page


def test_filters_select_by_vendor_name_id_and_either_uuid(cli, tmp_path):
    config = tmp_path / "gpuhooks.yaml"

    def selected(gpus, selector):
        config.write_text(json.dumps({"version": 1, "filters": {"f": selector}}))
        options = ("--config", config, "--simulate", gpus, "--filter", "f", "--json")
        return json.loads(cli("devices", *options).out)

    gpus = selected("2xmi300x:dpx", {"vendor": "amd"})
    assert [gpu["vendor"] for gpu in gpus] == ["amd"] * 4
    assert selected("h100", {"vendor": "amd"}) == selected("mi210", {"vendor": "nvidia"}) == []
    for selector, wanted in [
        ({"name": "*MI300X", "device-filter": "0x74A11002"}, gpus),
        ({"uuid": gpus[3]["uuid"]}, gpus[3:]),
        ({"uuid": gpus[3]["uuid"][:20]}, gpus[2:]),
    ]:
        assert selected("2xmi300x:dpx", selector) == wanted


@pytest.mark.parametrize(
    ("options", "env", "indices", "told"),
    [
        (["--gpus", "0,3"], {"HIP_VISIBLE_DEVICES": "2"}, [0, 3], "2,1/0,1/"),
        ([], {"ROCR_VISIBLE_DEVICES": "3,0,9,1", "CUDA_VISIBLE_DEVICES": "1"}, [1], "0//0"),
    ],
)
def test_run_watches_the_gpus_that_rocm_shows_its_command(node, options, env, indices, told):
    node.use_amd("4xmi250x", minors=[130, 128, 131, 129])
    done = node.cli("run", "--json", *options, "--", *ENV, env=env)
    assert [gpu["nvml_index"] for gpu in json.loads(done.stdout)["gpus"]] == indices
    assert told in done.stderr.splitlines()


def test_hold_is_refused(node):
    node.use_amd("mi210")
    done = node.cli("hold", "--gpu", "0", "--memory", "1G", check=False)
    assert done.returncode == 1 and "AMD's" in done.stderr


def test_doctor_checks_the_mapping_and_proves_the_setters(node):
    node.use_amd("4xmi250x", gres_conf="Name=gpu File=@[130-131,128-129]")
    page = node.cli("doctor").stdout + node.cli("doctor", "--test-settings", "1", "--yes").stdout
    assert f"Slurm's GPU 0 is {node.uuid(130)}" in page
    assert "Slurm's GPU 0 is ROCm's GPU 2" in page
    assert "set power 280 W by power_limit, and put it back" in page
    assert "by clock_range, and put it back" in page
    assert "nvidia" not in page.lower() and "FAIL" not in page
    assert (node.written(), node.changed()) == ({128}, {})


def test_doctor_names_amds_driver_when_there_is_none(node):
    node.use_amd("mi210")
    node.configure(simulate=None)
    page = node.cli("doctor", check=False).stdout
    assert "load the amdgpu driver" in page
    assert "nvidia-smi" not in page and "MPS" not in page
