"""What Slurm says: hook variables, gres.conf, and which job a PID belongs to."""
