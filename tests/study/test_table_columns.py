"""In a table for sweep report, a column or a unit is either certain or refused by name."""

import re

import pytest

from support.study import cli, cli_json


@pytest.fixture
def table(tmp_path):
    def table(text):
        (path := tmp_path / "t.csv").write_text(text.replace(" | ", "\n") + "\n")
        return "sweep", "report", str(path)

    return table


def figures(study):
    (only,) = study["settings"]
    return only.get("clock_mhz") or only["power_limit_w"], only["time_s"], only["energy_j"]


@pytest.mark.parametrize(
    "text",
    [
        "clock_mhz,time_s,Energy (mWh) | 900,120,10000",
        "clock_mhz,time_s,Energy (MWh) | 900,120,1e-5",
        "Frequency (GHz),time (min),kWh | 0.9,2,0.01",
        "clock_mhz,time_ms,energy_mj | 900,120000,36e6",
        "clock_mhz,elapsed_sec,Energy [MJ] | 900,120,0.036",
        "power_limit,runtime_s,average_power | 900,120,300",
        "cap_w,time,energy | 900,00:02:00,10 Wh",
        "clock,time,energy | MHz,min,Wh | 900,2,10",
        "clock_mhz,time_s,time_limit,max_power_w,power_w,cpu_energy_j | 900,120,600,700,300,5",
    ],
)
def test_what_is_certain_is_converted(table, text):
    assert figures(cli_json(*table(text))) == pytest.approx((900, 120, 36_000))


@pytest.mark.parametrize(
    ("text", "name", "unit"),
    [
        ("clock_mhz,time_s,max_power_w | 900,120,300", "max_power_w", None),
        ("clock_mhz,time_s,idle_energy_j | 900,120,36000", "idle_energy_j", None),
        ("clock_mhz,time_s,energy_per_gpu_j | 900,120,36000", "energy_per_gpu_j", None),
        ("clock_mhz,queue_time_s,power_w | 900,120,300", "queue_time_s", None),
        ("max_clock_mhz,time_s,power_w | 900,120,300", "max_clock_mhz", None),
        ("measured_clock_mhz,time_s,power_w | 900,120,300", "measured_clock_mhz", None),
        ("clock_mhz,time_s,energy | 900,120,10", "energy", "Wh"),
        ("clock_mhz,time_s,ENERGY_MJ | 900,120,36e6", "ENERGY_MJ", "mJ"),
        ("clock_mhz,time_s,Energy (kW h) | 900,120,0.01", "Energy (kW h)", "kWh"),
        ("clock_mhz,time_s,Energy (1000 J) | 900,120,36", "Energy (1000 J)", "kJ"),
        ("clock_mhz,time_s,energy_kilo_joules | 900,120,36", "energy_kilo_joules", "kJ"),
        ("clock_mhz,time_s,Energy (M Wh) | 900,120,1e4", "Energy (M Wh)", "mWh"),
        ("clock_mhz,time_s,Energy Mwh | 900,120,1e4", "Energy Mwh", "mWh"),
        ("clock_mhz,time_min,power_w | 900,2,300", "time_min", "min"),
        ("clock_mhz,time_ticks,power_w | 900,120000,300", "time_ticks", "ms"),
        ("clock_mhz,time,energy_j | 900,120000,36000", "time", "ms"),
        ("clock_mhz,time,energy_j | 900,2,36000", "time", "min"),
        ("clock_mhz,time,energy_j | 900,120,36000", "time", "s"),
        ("power_limit,runtime,average_power | 900,120000,300", "runtime", "ms"),
        ("clock_mhz,time_100_ms,power_w | 900,120,300", "time_100_ms", "s"),
        ("clock_mhz,time_s,power | 900,120,300000", "power", "mW"),
        ("freq,time_s,power_w | 0.9,120,300", "freq", "GHz"),
        ("clock,time,energy | MHz,s,kilojoules | 900,120,36", "energy", "kJ"),
    ],
)
def test_what_is_not_is_refused_with_the_option_that_settles_it(table, text, name, unit):
    command = table(text)
    said = cli(*command, status=2).stderr
    if column := re.search(r"--column '(.+)'", said):
        assert f"'{name}' may not be" in said
        command += ("--column", column[1])
    if unit:
        said = cli(*command, status=2).stderr
        command += ("--unit", re.search(rf"'{re.escape(name)}' .*--unit (\w+=)", said)[1] + unit)
    assert figures(cli_json(*command)) == pytest.approx((900, 120, 36_000))


def test_a_small_boards_milliwatts_are_not_taken_for_a_nodes_watts(table):
    assert "--unit power=" in cli(*table("clock,time_s,power | 900,120,5000"), status=2).stderr


def test_a_limit_up_to_100_may_be_watts_or_percent(table):
    command = table("power_limit,time_s,power_w | 60,12,200 | 100,10,300")
    assert "--unit limit=" in cli(*command, status=2).stderr
    assert cli_json(*command, "--unit=limit=%")["least_energy"]["power_limit_pct"] == 60
    assert "as in time=ms" in cli(*command, "--unit=limit=J", status=2).stderr


def test_a_second_setting_is_not_averaged_away(table):
    command = table("cap_w,mem_clock,time_s,power_w | 300,800,12,200 | 300,1200,10,300")
    assert "'mem_clock' may not be" in cli(*command, status=2).stderr
    assert cli_json(*command, "--column=memclock=mem_clock")["least_energy"]["mem_clock_mhz"] == 800


def test_a_figure_for_each_epoch_is_not_set_against_a_total(table):
    said = cli(*table("clock_mhz,time_per_epoch_s,energy_j | 900,12,36000"), status=2).stderr
    assert "'time_per_epoch_s' and 'energy_j' may not cover the same work" in said


def test_a_sweeps_own_csv_keeps_its_settings_and_stays_simulated(table):
    text = (
        "clock_mhz,mem_clock_mhz,time_s,energy_j,energy_ci_j,simulated,setting,gpuhooks_version | "
        '900,800,12,2000,5,1,"900 MHz, 800 MHz memory",0.4.0 | '
        ',800,10,3000,5,1,"default, 800 MHz memory",0.4.0'
    )
    study = cli_json(*table(text))
    found = [(each["clock_mhz"], each["mem_clock_mhz"]) for each in study["settings"]]
    assert (found, study["simulated"]) == ([(900, 800), (None, 800)], True)


def test_an_overlay_reads_back_as_its_sweeps_and_gets_the_nodes_watts_once(table, tmp_path):
    *command, first = table("clock_mhz,time_s,power_w | 900,12,200 | 1200,10,300")
    (second := tmp_path / "u.csv").write_text("clock_mhz,time_s,power_w\n900,20,100\n")
    cli(*command, first, str(second), "--node-watts=100", "--csv", both := f"{tmp_path}/both.csv")
    studies = cli_json(*command, both)["experiments"]
    assert [study["least_energy"]["energy_j"] for study in studies] == [3600, 4000]
    assert "already" in cli(*command, both, "--node-watts=100", status=2).stderr


def test_a_measured_column_that_is_mostly_zero_does_not_split_a_table(table):
    rows = [
        f"app{app},{mhz},10,100,{0 if app else mhz / 9000}"
        for app in range(6)
        for mhz in (600, 900, 1200)
    ]
    studies = cli_json(*table(" | ".join(["app,clock_mhz,time_s,power_w,fp64", *rows])))
    assert [len(study["settings"]) for study in studies["experiments"]] == [3] * 6
