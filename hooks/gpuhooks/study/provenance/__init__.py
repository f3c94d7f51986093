"""What a job ran and with what, as the job itself saves it."""
