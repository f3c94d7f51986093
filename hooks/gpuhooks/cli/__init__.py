"""The gpuhooks command, one module for each subcommand."""
