"""Slurm hooks that set, measure, log and restore each job's GPUs."""

__version__ = "0.4.0"
