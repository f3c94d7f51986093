"""The sink that compresses the rows of a record that is meant for no archive."""

from __future__ import annotations

from gpuhooks.node.filing import destination
from gpuhooks.node.filing.sink import COMPRESSION, RecordSink
from gpuhooks.node.site import Site
from gpuhooks.records import rows, store
from gpuhooks.records.summary import Summary


class CompressionSink(RecordSink):
    suffix, purpose, lane = COMPRESSION, "compress records", "spool"

    def wants(self, folder: str, summary: Summary, site: Site) -> bool:
        """The archive's sink compresses its own records, and the filing step the small ones."""
        if site.archive or not rows.plain_bytes(folder):
            return False
        return not destination.current(self.layout, self.site)

    def take(self, folder: str) -> None:
        rows.compress(folder, self.site.readers(store.load_summary(folder).uid))
