"""What the Prolog would decide for a job, with nothing changed."""
