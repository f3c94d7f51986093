"""This node's GPUs, or those that a filter or a mig-parted config selects."""
