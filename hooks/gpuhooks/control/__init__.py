"""Claims, the journal and the one reconcile."""
