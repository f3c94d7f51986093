"""What is stored for each job: formats, spool and archive."""
