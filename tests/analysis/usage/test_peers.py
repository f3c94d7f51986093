"""gpuhooks node"""

import random
import statistics

from gpuhooks.analysis.usage.medians import Medians
from gpuhooks.records.summary import Applied, Setting
from support.ledgers import gpu_of


def test_a_bad_gpu_stands_out_and_one_locked_low_does_not(close, cli):
    locked = {"clock": Setting("705", "option", Applied(705, 705))}
    for node, mhz in (("n1", 1980), ("n2", 1965), ("n3", 1950)):
        close(1, [gpu_of(node, 0, mhz=mhz), gpu_of(node, 1, mhz=1410, name="A100")], node=node)
    close(2, [gpu_of("n1", 0, mhz=705, settings=locked)])
    close(3, [gpu_of("n4", 0, mhz=300)], node="n4", simulated=True)
    trouble = {"throttled": {"heat": 1800, "power cap": 360}, "errors": ["GPU is lost"]}
    bad = gpu_of("n17", 0, mhz=1572, celsius=85, seen=trouble)
    close(4, [bad, gpu_of("n17", 1, mhz=705, settings=locked)], node="n17")

    first, second = cli("node n17 --json", 1)["gpus"]
    assert (first["loaded_clock_mhz"], first["peers"]["loaded_clock_mhz"]) == (1572, 1965)
    assert (first["throttled_pct"], first["power_capped_pct"], first["peers"]["gpus"]) == (
        50,
        10,
        3,
    )
    assert [found["kind"] for found in first["findings"]] == ["slow", "hot", "throttled", "fault"]
    assert (second["peers"]["loaded_clock_mhz"], second["findings"]) == (705, [])
    page = cli("node n17", 1)
    assert "GPU 0: its clock under load is 20 % below its peers'" in page
    assert "last in job 4: GPU is lost" in page
    assert cli("node --node n2").splitlines()[-1] == "No findings"
    assert cli("node n4 --json")["gpus"][0]["peers"]["loaded_clock_mhz"] is None


def test_the_fleets_worst_gpus_come_first(close, cli):
    odd = {("n2", 1): {"mhz": 1782}, ("n5", 0): {"celsius": 92}, ("n3", 0): {"mhz": 1900}}
    for node in (f"n{number}" for number in range(1, 7)):
        close(1, [gpu_of(node, at, **odd.get((node, at), {})) for at in (0, 1)], node=node)
    close(2, [gpu_of("n6", 1, seen={"errors": ["GPU is lost"]})], node="n6")

    fleet = cli("node --json", 1)
    ranking = [(gpu["node"], gpu["nvml_index"], gpu["score"]) for gpu in fleet["gpus"]]
    assert ranking[:4] == [("n6", 1, 5.5), ("n5", 0, 4), ("n2", 1, 2), ("n3", 0, 0)]
    assert (fleet["node"], len(fleet["nodes"]), len(ranking)) == (None, 6, 12)
    alone = cli("node n2 --json", 1)
    assert (alone["node"], alone["gpus"][1]) == ("n2", fleet["gpus"][2])
    assert cli("node n[1,3-4] --json")["nodes"] == ["n3", "n1", "n4"]
    page = cli("node n[2-9] -n 2", 1)
    assert "n5 GPU 0: under load it is 32 C hotter" in page
    assert "Of the other 8 GPUs, 1 have findings" in page
    assert "no GPU job ended on n7, n8, n9" in page


def test_a_median_without_some_is_that_of_the_rest():
    chance = random.Random(1)
    for _ in range(300):
        values = {at: chance.choice([None, *range(5)]) for at in range(chance.randrange(9))}
        apart = chance.sample(range(9), chance.randrange(5))
        rest = [value for at, value in values.items() if at not in apart and value is not None]
        assert Medians(values.items()).without(apart) == (statistics.median(rest) if rest else None)
