"""Files for the monitoring that a site already runs."""
