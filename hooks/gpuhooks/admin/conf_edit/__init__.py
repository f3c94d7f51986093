"""Our edits of the site's files, as text. Nothing here writes."""
