"""Records written straight to disk, for tests that need many, or old ones."""

import os
import time
from pathlib import Path

from gpuhooks.records import arrays, slurm_facts, store
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import COMPLETE, FORMAT, Summary
from gpuhooks.system import files, schema

DAY = 86400


def write_record(root, job, days_ago=0.0, **fields):
    """Return the record's folder. It is that of a finished job of the caller's, by default."""
    usual = {"attempt": 0, "node": "n1", "uid": os.getuid(), "gid": os.getgid(), "user": "someone"}
    usual |= {"state": COMPLETE, "duration_s": 1.0, "started_at": time.time() - days_ago * DAY}
    summary = Summary(format=FORMAT, job_id=str(job), started_boot_s=0, **{**usual, **fields})
    folder = store.folder_for(str(root), summary)
    store.save(folder, summary, files.Readers(summary.uid))
    if summary.slurm:
        tell(folder, **vars(summary.slurm))
    return Path(folder)


def tell(folder, **facts):
    """Give a record Slurm's word, as the filing step would."""
    folder = Path(folder)
    (folder / slurm_facts.FILE).write_text(schema.dumps(SlurmFacts(**facts)))
    arrays.add(str(folder.parents[1]), store.load_summary(str(folder)))
