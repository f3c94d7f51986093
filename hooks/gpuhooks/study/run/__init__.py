"""The hooks around one command, without Slurm."""
