"""The ledger, summed by user or compared by GPU."""
