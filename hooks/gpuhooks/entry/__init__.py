"""What Slurm and the launchers start: the hooks and their background helpers."""
