"""How a job ended, where Slurm has not said."""

import pytest


@pytest.mark.parametrize(
    ("status", "ending", "said"),
    [
        (0, [None, None, None], "end unknown"),  # so too after a time-out or a cancel
        (1, [None, None, None], "end unknown"),  # so too after a node's failure
        (253, [None, None, "OUT_OF_MEMORY"], "OUT_OF_MEMORY"),
        (3 << 8, [3, None, None], "exit 3"),
        (11, [None, 11, None], "SIGSEGV"),
    ],
)
def test_without_slurms_word_the_epilogs_status_is_believed_only_where_it_is_plain(
    node, status, ending, said
):
    node.prolog(7)
    node.task_prolog(7, SLURM_JOB_NAME="forged", SLURM_ARRAY_JOB_ID=5, SLURM_ARRAY_TASK_ID=0)
    node.epilog(7, SLURM_JOB_EXIT_CODE=status)
    report = node.report(7)
    assert [report[key] for key in ("exit_code", "exit_signal", "ended_by")] == ending
    assert [report[key] for key in ("state", "name", "array_job_id", "suspended_s")] == [None] * 4
    assert f": {said} " in node.cli("report", 7).stdout.splitlines()[0]
    node.assert_at_rest()
