"""Calls that can be abandoned."""

import threading

import pytest

from gpuhooks.system.deadline import Call, Deadline, TimedOut, calls_for
from gpuhooks.system.errors import Crashed, InputError


@pytest.mark.parametrize("stuck", [{0}, {3}, {7}, {0, 1, 2, 3, 4, 5, 6}])
def test_calls_that_hang_hold_up_no_other(stuck):
    release = threading.Event()

    def work(key):
        if key in stuck:
            release.wait()
        return key * 2

    calls = calls_for(work, range(8))
    for key in calls.keys() - stuck:
        assert calls[key].result(Deadline(60)) == key * 2
    for key in stuck:
        with pytest.raises(TimedOut):
            calls[key].result(Deadline(0))
    release.set()
    assert [call.result(Deadline(60)) for call in calls.values()] == [*range(0, 16, 2)]


def test_an_expected_error_is_the_callers_and_a_bug_is_reported_unasked(reported_crashes):
    def refuse():
        raise InputError("no")

    with pytest.raises(InputError):
        Call(refuse).result(Deadline(60))
    assert reported_crashes == []

    (call := Call(lambda: {}["planted"])).join()
    assert isinstance(reported_crashes.pop(), KeyError)
    with pytest.raises(Crashed, match="planted"):
        call.result(Deadline(0))
