"""Rows on their way in from dmon, and out to other formats."""
