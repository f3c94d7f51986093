"""A running job's summary, as the hooks keep it beside its claim until they close the record.

It is in /run because the spool may be full or hung, which must not keep a GPU from being put back.
"""

from __future__ import annotations

import contextlib
import json

from gpuhooks.records.summary import Summary
from gpuhooks.system import files, schema
from gpuhooks.system.layout import Layout

CLAIM, DRAFT = "claim.json", "draft.json"


def read_state(layout: Layout, claim_id: str, name: str) -> bytes:
    """A file of a claim's folder, which may be renamed at any moment. Empty if there is none."""
    for parent in (layout.claims, layout.ended):
        with contextlib.suppress(OSError):
            return files.read(f"{parent}/{claim_id}/{name}", 2**24)
    return b""


def is_format_1(claim: object) -> bool:
    return type(claim) is dict and claim.get("format") == 1


class Drafts:
    """A live job's is changed under the claims lock, and an ended job's under its claim's own."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def load(self, claim_id: str) -> Summary | None:
        """None if the job leaves no record, or the draft is torn."""
        try:
            if text := read_state(self._layout, claim_id, DRAFT):
                return schema.loads(Summary, text)
            if not is_format_1(claim := json.loads(read_state(self._layout, claim_id, CLAIM))):
                return None
            from gpuhooks.node.control import format_1

            return format_1.draft_in(claim)
        except ValueError:
            return None

    def save(self, claim_id: str, draft: Summary) -> None:
        files.write(f"{self._layout.claim_folder(claim_id)}/{DRAFT}", schema.dumps(draft))
