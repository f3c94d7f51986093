"""Energy studies: from the runs of a sweep, or a table of results, to the best setting."""
