"""One job's report, with its findings, as text, JSON and HTML."""
