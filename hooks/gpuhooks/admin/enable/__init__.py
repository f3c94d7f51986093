"""`gpuhooks enable` and `disable`: a plan of changes, which is shown and then carried out."""
