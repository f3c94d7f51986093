"""What a researcher runs: `run`, marks, provenance and sweeps."""
