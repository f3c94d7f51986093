from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuhooks.hardware.device import ClockRange, Gpu, Settings
from gpuhooks.policy.baseline import baseline_for
from gpuhooks.policy.config import Config, permissive
from gpuhooks.policy.config_file import parse_config
from gpuhooks.policy.plan import Asked
from gpuhooks.policy.planner import make_plan
from gpuhooks.policy.request import parse_request
from gpuhooks.slurm.job import Job
from gpuhooks.system.errors import InputError

H100 = Gpu(
    *(0, 2, "GPU-h", "0x233010DE", "H100"),
    sm_clocks_mhz=list(range(345, 1981, 15)),
    mem_clocks_mhz=[1593, 2619],
    power_min_w=200,
    power_max_w=700,
    power_default_w=700,
)
OTHER_H100 = replace(H100, nvml_index=1, uuid="GPU-i")
DISPLAY = Gpu(2, 0, "GPU-d", "0x1FB010DE", "Display")
JOB = Job("7", "n03", 1000, 100, "ada", partition="gpu", account="phys", reservation="night")
NAMES = """
filters: {h100: {name: H100}, display: {name: Display}, second: {devices: [1]}}
profiles: {eco: {clock: 1005, power: 300}, max: {clock: 1980}}
"""
SITE = """
baseline: [{devices: h100, clock: 1040}]
rules:
  - match: {partition: gpu, devices: h100}
    defaults: {power: 500}
    allow: {clock: [210, 1412], power: [150, 600], mps: true}
  - {match: {devices: display}, hide: true}
"""


def site(text):
    return parse_config("site.yaml", lambda _: (NAMES + text).encode())


def plan(comment="", config=SITE, gpus=(H100,), job=JOB, options=None, **facts):
    config = site(config) if isinstance(config, str) else config
    return make_plan(config, job, parse_request(comment, options or {}), gpus, **facts)


def mhz(low, high=None):
    return ClockRange(low, high or low)


def test_an_option_beats_a_comment_beats_a_profile_beats_a_default():
    config = """
rules:
  - match: {}
    defaults: {profile: max, power: 500, mem_clock: low, compute_mode: exclusive}
    allow: {clock: true, power: true, mem-clock: true}
"""
    comment = "gpu-profile=ECO gpu-clock=900 gpu-mem-clock=1593"
    [gpu] = plan(comment, config, options={"gpu-mem-clock": "high"}).gpus
    assert gpu.settings == Settings(mhz(900), mhz(2619), 300, "exclusive")
    assert gpu.asked == {
        "clock": Asked("900", "comment", True),
        "mem_clock": Asked("high", "option", True),
        "power": Asked("300", "profile", True),
        "compute_mode": Asked("exclusive", "default", False),
    }
    assert plan("", config).gpus[0].settings.clock == mhz(1980)


@pytest.mark.parametrize(
    ("text", "clock", "snapped"),
    [
        ("1.32GHz", mhz(1320), False),
        ("900-1410", mhz(900, 1410), False),
        ("1040", mhz(1035), True),
        ("1045", mhz(1050), True),
        ("1042.5", mhz(1035), True),
        ("210-1412", mhz(345, 1410), True),
        ("low", mhz(345), False),
        ("medium", mhz(885), False),
        ("high", mhz(1410), False),
    ],
)
def test_a_clock_is_one_that_is_supported_and_allowed(text, clock, snapped):
    result = plan(f"gpu-clock={text}")
    assert result.gpus[0].settings.clock == clock
    assert [f"becomes {clock}" in notice for notice in result.notices] == [True] * snapped


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 2200), min_size=4, max_size=4).map(sorted), st.booleans())
def test_no_request_gets_a_clock_outside_the_limit(numbers, inside):
    least, low, high, most = numbers if inside else [numbers[i] for i in (1, 0, 3, 2)]
    config = f"rules: [{{match: {{}}, allow: {{clock: [{least}, {most}]}}}}]"
    result = plan(f"gpu-clock={low}-{high}", config)
    clock = result.gpus[0].settings.clock
    assert (clock is None) == bool(result.refusals)
    if clock:
        assert least <= clock.min_mhz <= clock.max_mhz <= most
        assert {clock.min_mhz, clock.max_mhz} <= set(H100.sm_clocks_mhz)


UNMET = [
    ("gpu-power=900", "the allowed range on H100 is 200-600 W"),
    ("gpu-power=160", "the allowed range on H100 is 200-600 W"),
    ("gpu-power=100%", "that is 700 W, and the allowed range on H100 is 200-600 W"),
    ("gpu-clock=1413", "the allowed range on H100 is 345-1410 MHz"),
    ("gpu-clock=300", "the allowed range on H100 is 345-1410 MHz"),
    ("gpu-clock=900-1980", "the allowed range on H100 is 345-1410 MHz"),
    ("gpu-mem-clock=low", "the site allows only gpu-clock, gpu-power, gpu-mps"),
    ("gpu-profile=max", "gpu-profile=max (clock 1980) is"),
    ("gpu-profile=ecco", "did you mean eco?"),
    ("gpu-filter=zzz", "choose from h100, display, second"),
    ("gpu-filter=display", "none of the job's GPUs on a node passes"),
    ("gpu-clock=fast", "'fast' is not a clock"),
]


@pytest.mark.parametrize(("comment", "said"), UNMET)
def test_a_refusal_is_given_once_and_nothing_is_set(comment, said):
    result = plan(f"{comment} gpu-mps", gpus=[H100, OTHER_H100, DISPLAY])
    [refusal] = result.refusals
    assert said in refusal
    assert not any(gpu.settings for gpu in result.gpus)
    assert result.mps is None
    assert plan(comment, gpus=[OTHER_H100], job=replace(JOB, node="n9")).refusals == [refusal]


@pytest.mark.parametrize(("comment", "said"), UNMET)
def test_an_optional_request_gives_a_notice_and_falls_back_to_the_default(comment, said):
    result = plan(f"{comment} gpu-optional gpu-mps")
    [gpu], [notice] = result.gpus, result.notices
    assert said in notice
    assert (result.refusals, result.mps) == ([], Asked("yes", "comment", False))
    assert (gpu.settings, gpu.shown) == (Settings(power=500), True)
    assert not any(asked.required for asked in gpu.asked.values())


@pytest.mark.parametrize(
    ("config", "facts", "said"),
    [
        ("mode: observe" + SITE, {}, "observe mode"),
        ("mode: off" + SITE, {}, "off mode"),
        (SITE, {"observe_because": "PrologFlags has RunInJob"}, "PrologFlags has RunInJob"),
        (Config(), {}, "there is no gpuhooks.yaml"),
    ],
    ids=["observe", "off", "forced", "no-file"],
)
def test_only_enforce_mode_changes_hides_or_refuses(config, facts, said):
    comment = "gpu-clock=1320 gpu-power=lots gpu-mps gpu-filter=h100"
    result = plan(comment, config, [H100, DISPLAY], **facts)
    assert (result.refusals, result.mps) == ([], None)
    assert all(gpu.shown and not gpu.settings and not gpu.baseline for gpu in result.gpus)
    assert result.gpus[0].asked["clock"] == Asked("1320", "comment", False)
    assert any("gpu-clock=1320" in notice and said in notice for notice in result.notices)
    assert any("'lots'" in notice for notice in result.notices)
    assert plan("", config, **facts).notices == []


@pytest.mark.parametrize(
    ("allow", "comment", "expected"),
    [
        ("{profiles: [max]}", "gpu-profile=max", Settings(mhz(1980))),
        ("{profiles: true}", "gpu-profile=eco", Settings(mhz(1005), power=300)),
        ("{profiles: [max]}", "gpu-profile=eco", "allows only gpu-profile=max"),
        ("{profiles: [max]}", "gpu-profile=max gpu-clock=900", "allows only gpu-profile=max"),
        ("{power: [50%, 600]}", "gpu-power=70%", Settings(power=490)),
        ("{power: [50%, 600]}", "gpu-power=300", "350-600 W"),
        ("{power: [50, 100]}", "gpu-power=70", "supports no limit in the allowed 50-100 W"),
        ("{clock: [1036, 1049]}", "gpu-clock=1040", "supports no clock in the allowed"),
        ("{clock: [1036, 1410]}", "gpu-clock=1037", Settings(mhz(1050))),
        ("{clock: false}", "gpu-clock=900", "allows no GPU settings"),
        ("{compute_mode: true}", "gpu-compute-mode=exclusive", Settings(compute_mode="exclusive")),
        ("{compute_mode: [default]}", "gpu-compute-mode=exclusive", "mode is default"),
        ("{}", "gpu-mps", "gpu-mps is refused"),
    ],
)
def test_what_allow_allows(allow, comment, expected):
    result = plan(comment, f"rules: [{{match: {{}}, allow: {allow}}}]")
    if isinstance(expected, Settings):
        assert (result.gpus[0].settings, result.refusals) == (expected, [])
    else:
        assert expected in result.refusals[0]


@pytest.mark.parametrize(
    ("match", "matches"),
    [
        ("{}", True),
        ("{partition: [cpu, gpu], account: PHYS, reservation: night}", True),
        ("{partition: 'cpu, g*'}", True),
        ("{partition: gpu, account: chem}", False),
        ("{partition: gp}", False),
        ("{user: ada}", True),
        ("{user: 1000}", True),
        ("{user: Ada}", False),
        ("{group: lab}", True),
        ("{group: wheel}", False),
        ("{qos: high}", True),
        ("{qos: low}", False),
        ("{node: 'n[01-04]'}", True),
        ("{node: 'n[1-4]'}", False),
        ("{devices: [display, h100]}", True),
        ("{devices: display}", False),
    ],
)
def test_the_first_rule_that_matches_wins(match, matches):
    config = f"rules: [{{match: {match}}}, {{match: {{}}}}]"
    result = plan("", config, job=replace(JOB, qos="high"), groups=["users", "lab"])
    assert (result.gpus[0].rule, result.notices) == (1 if matches else 2, [])


def test_with_no_rule_there_are_no_defaults_and_no_requests():
    job = replace(JOB, partition="debug")
    [gpu] = plan(job=job).gpus
    assert (gpu.rule, gpu.settings, gpu.baseline) == (None, Settings(), Settings(mhz(1035)))
    assert "allows no GPU settings" in plan("gpu-clock=1320", job=job).refusals[0]


def test_a_rule_has_its_own_mode():
    config = (
        "mode: observe\nrules: [{match: {devices: second}, mode: enforce, allow: {clock: yes}}]"
    )
    result = plan("gpu-clock=900", config, [H100, OTHER_H100])
    assert [gpu.settings.clock for gpu in result.gpus] == [None, mhz(900)]
    assert result.notices == [
        "gpu-clock=900 is not applied to some GPUs: gpuhooks is in observe mode"
    ]


def test_a_default_or_baseline_that_does_not_fit_only_gives_a_notice():
    config = "baseline: [{power: 50}]\nrules: [{match: {}, defaults: {power: 900, clock: 1040}}]"
    result = plan("", config)
    assert (result.gpus[0].settings, result.gpus[0].baseline) == (Settings(mhz(1035)), Settings())
    assert result.refusals == []
    assert result.notices == [
        "the site's default power 900 is not applied: the allowed range on H100 is 200-700 W",
        "the site's baseline power 50 is not applied: the allowed range on H100 is 200-700 W",
    ]


def test_requests_are_for_the_gpus_that_tasks_are_shown():
    result = plan("gpu-clock=900 gpu-filter=second", gpus=[H100, OTHER_H100, DISPLAY])
    assert [(gpu.shown, gpu.settings) for gpu in result.gpus] == [
        (False, Settings(power=500)),
        (True, Settings(mhz(900), power=500)),
        (False, Settings()),
    ]


def test_a_job_with_only_hidden_gpus_is_told():
    assert "hides all" in plan("", gpus=[DISPLAY]).notices[0]
    assert "hides all" in plan("gpu-clock=900", gpus=[DISPLAY]).refusals[0]


def test_a_shared_gpu_takes_no_request_and_no_default():
    for comment in ("gpu-clock=900", "gpu-mps", "gpu-profile=eco"):
        assert "shares its GPU" in plan(comment, shared=["GPU-h"]).refusals[0]
    result = plan(gpus=[H100, OTHER_H100], shared=["GPU-h"])
    assert [gpu.settings for gpu in result.gpus] == [Settings(), Settings(power=500)]
    assert (len(result.notices), result.refusals) == (1, [])


@pytest.mark.parametrize("gpus", [[], [H100, DISPLAY]], ids=["none-known", "some-known"])
@pytest.mark.parametrize(
    ("comment", "config", "refused"),
    [
        ("gpu-clock=900", SITE, True),
        ("gpu-filter=h100", SITE, True),
        ("gpu-clock=900 gpu-optional", SITE, False),
        ("", SITE, False),
        ("gpu-clock=900", "mode: observe", False),
        ("gpu-clock=900", "rules: [{match: {user: ada}, mode: observe}]", False),
        ("gpu-clock=900", "mode: observe\nrules: [{match: {devices: h100}, mode: enforce}]", True),
    ],
    ids=range(7),
)
def test_in_doubt_nothing_is_changed(gpus, comment, config, refused):
    result = plan(comment, config, gpus, doubts=["GPU 3 is not in gres.conf"])
    [message] = result.refusals if refused else result.notices
    assert message.endswith("GPU 3 is not in gres.conf")
    assert bool(result.refusals) == refused
    assert all(gpu.shown and not gpu.settings and not gpu.baseline for gpu in result.gpus)


def test_a_node_where_the_job_has_no_gpu_does_not_stop_it():
    result = plan("gpu-clock=900", gpus=[])
    assert result.refusals == []
    assert result.notices == ["gpu-clock=900 is not applied: the job has no GPU here"]


def test_sampling():
    config = "capture: {interval: 2s, min_interval: 500ms, devices: h100}"
    assert plan("", config).interval_s == 2
    assert plan("gpu-sample=0.5", config + "\nmode: observe").interval_s == 0.5
    assert "0.5-60 s" in plan("gpu-sample=0.4", config).refusals[0]
    assert plan("gpu-sample=0.4 gpu-optional", config).interval_s == 2
    assert [gpu.captured for gpu in plan("", config, [H100, DISPLAY]).gpus] == [True, False]
    assert not plan("", "mode: off").gpus[0].captured


def test_the_permissive_config_is_limited_by_the_hardware_alone():
    result = plan("gpu-clock=high gpu-mem-clock=low gpu-power=700 gpu-mps", permissive())
    assert result.gpus[0].settings == Settings(mhz(1980), mhz(1593), 700)
    assert result.mps == Asked("yes", "comment", True)
    assert "345-1980 MHz" in plan("gpu-clock=2000", permissive()).refusals[0]


def test_where_the_driver_lists_no_values_plausible_numbers_are_left_to_it():
    [gpu] = plan("gpu-clock=1040 gpu-power=40", permissive(), [DISPLAY]).gpus
    assert gpu.settings == Settings(mhz(1040), power=40)
    for comment in (
        "gpu-clock=high",
        "gpu-power=70%",
        f"gpu-clock={2**32 + 900}",
        "gpu-power=5000kW",
    ):
        assert plan(comment, permissive(), [DISPLAY]).refusals


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("", True),
        ("mode: observe", None),
        ("mode: observe\nrules: [{match: {node: n03, devices: h100}, mode: enforce}]", True),
        ("mode: observe\nrules: [{match: {node: n04}, mode: enforce}]", None),
        ("mode: observe\nrules: [{match: {user: ada}, mode: enforce}]", None),
        ("rules: [{match: {devices: h100}, mode: off}]", None),
    ],
)
def test_an_idle_gpu_gets_its_baseline_only_if_jobs_in_general_are_enforced(config, expected):
    entries = "baseline: [{node: n04, power: 200}, {devices: h100, power: 50%}, {clock: low}]\n"
    assert baseline_for(site(entries + config), H100, "n03") == (expected and Settings(power=350))


def test_gres_mps_needs_no_rule_but_only_enforce_mode_starts_a_daemon():
    def planned(config, comment="", **facts):
        return plan(comment, config, job=replace(JOB, gres_mps=True), shared=["GPU-h"], **facts)

    result = planned("")
    assert (result.gres_mps.required, result.mps, result.notices) == (True, None, [])
    assert result.with_mps(result.gpus[0]).settings == Settings(compute_mode="exclusive")
    assert not planned("", "gpu-optional").gres_mps.required
    assert "is refused: unknown" in planned("", gpus=[], doubts=["unknown"]).refusals[0]
    for config, why in (
        (Config(), "there is no gpuhooks.yaml, so gpuhooks is in observe mode"),
        ("mode: off", "gpuhooks is in off mode"),
        ("rules: [{match: {}, mode: observe}]", "gpuhooks is in observe mode"),
    ):
        result = planned(config)
        assert (result.gres_mps, result.refusals) == (None, [])
        assert result.notices == [f"MPS for --gres=mps is not applied: {why}"]
        assert not result.with_mps(result.gpus[0]).settings


def test_a_jobs_own_compute_mode_comes_before_that_of_its_daemon():
    result = plan("gpu-mps gpu-compute-mode=default", permissive())
    assert result.with_mps(result.gpus[0]).settings == Settings(compute_mode="default")


GPM = replace(H100, gpm=True)
AUTO_BY_DEFAULT = "rules: [{match: {}, defaults: {clock: auto, slowdown: 3%}}]"


def test_auto_gets_the_rules_range_one_clock_and_a_sample_each_second():
    gpus = [GPM, replace(GPM, uuid="GPU-i"), DISPLAY]
    job = replace(JOB, nodelist="n03")
    result = plan("gpu-clock=AUTO gpu-sample=10s", gpus=gpus, job=job)
    terms = result.governing
    assert (terms.gpus, terms.slowdown, terms.has_other_nodes) == (["GPU-h", "GPU-i"], 0.05, False)
    assert (terms.clocks_mhz[0], terms.clocks_mhz[-1], terms.top_mhz) == (795, 1410, 1980)
    assert (result.gpus[0].settings, result.interval_s) == (Settings(power=500), 1)
    for wide in (replace(job, nodelist="n[03-04]"), replace(job, het_leader="6")):
        assert plan("gpu-clock=auto", gpus=[GPM], job=wide).governing.has_other_nodes


@pytest.mark.parametrize(
    ("comment", "slowdown"),
    [
        ("", 0.03),
        ("gpu-slowdown=12.5%", 0.125),
        ("gpu-clock=auto", 0.03),
        ("gpu-clock=default", None),
        ("gpu-slowdown=0", None),
        ("gpu-clock=auto gpu-slowdown=0%", None),
    ],
)
def test_a_job_can_change_or_decline_a_default_of_auto(comment, slowdown):
    result = plan(comment, AUTO_BY_DEFAULT, [GPM])
    assert (result.governing and result.governing.slowdown) == slowdown
    assert (result.notices, result.refusals, "clock" in result.gpus[0].asked) == (
        [],
        [],
        bool(slowdown),
    )


def test_to_decline_is_no_way_round_a_fixed_default():
    result = plan("gpu-clock=default", "rules: [{match: {}, defaults: {clock: 1005}}]", [GPM])
    assert result.gpus[0].settings.clock == mhz(1005)


@pytest.mark.parametrize(
    ("comment", "config", "gpus", "facts", "why"),
    [
        ("gpu-clock=auto", SITE, [replace(GPM, gpm=False)], {}, "no GPM counters to tell a job's"),
        ("gpu-clock=auto", SITE + "capture: {gpm: false}", [GPM], {}, "`gpuhooks sweep`"),
        ("gpu-clock=auto", SITE, [GPM], {"shared": ["GPU-h"]}, "shares its GPU"),
        ("gpu-clock=auto", "rules: [{match: {}}]", [GPM], {}, "allows no GPU settings"),
        ("gpu-clock=900", "rules: [{match: {}, allow: {clock: auto}}]", [GPM], {}, "is auto"),
        ("gpu-clock=auto", SITE, [GPM, replace(GPM, sm_clocks_mhz=[900])], {}, "different models"),
        ("gpu-clock=auto gpu-slowdown=5", SITE, [GPM], {}, "such as 5%"),
        ("gpu-clock=auto gpu-slowdown=51%", SITE, [GPM], {}, "0% to 50%"),
        ("gpu-mem-clock=auto", SITE, [GPM], {}, "is not a clock"),
    ],
)
def test_auto_is_refused_with_its_reason(comment, config, gpus, facts, why):
    result = plan(comment, config, gpus, **facts)
    assert (result.governing, [why in refusal for refusal in result.refusals]) == (None, [True])


def test_a_default_of_auto_stops_no_job():
    result = plan("", AUTO_BY_DEFAULT)
    assert (result.governing, result.refusals, len(result.notices)) == (None, [], 1)
    assert "it is for gpu-clock=auto" in plan("gpu-slowdown=5%").notices[0]
    with pytest.raises(InputError, match="a baseline can't be auto"):
        site("baseline: [{clock: auto}]")
