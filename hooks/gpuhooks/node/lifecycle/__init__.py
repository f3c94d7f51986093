"""A job's start and end, and the repairs for when either was missed.

A Prolog runs prolog.py, whose worker runs start.py. That calls planning, new_claim, claiming,
applying and last_steps, in this order. An Epilog runs epilog.py, whose worker runs end.py. That
calls closing and last_steps.
"""
