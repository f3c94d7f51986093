"""Claims, journals, each GPU's target and the one reconcile."""
