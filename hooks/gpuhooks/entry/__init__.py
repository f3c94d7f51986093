"""What Slurm and systemd start. It reads the arguments, and hands over to node/."""
