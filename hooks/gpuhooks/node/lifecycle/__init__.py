"""A job's start and end, and the repairs for when either was missed."""
