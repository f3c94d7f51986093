"""Files, locks, deadlines, /proc, spawning and text. Nothing here knows of GPUs or jobs."""
