"""What follows a closed record: the ledger, the archive and the exporters."""
