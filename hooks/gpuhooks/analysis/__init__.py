"""Reports and findings, from records alone."""
