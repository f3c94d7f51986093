"""The checks behind `gpuhooks doctor`."""
