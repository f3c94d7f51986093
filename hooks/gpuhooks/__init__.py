"""Slurm hooks that set, measure, log and restore each job's GPUs."""

__version__ = "0.2.0"
