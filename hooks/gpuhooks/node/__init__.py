"""All that runs as root on a compute node. To follow a job, begin at lifecycle/prolog.py."""
