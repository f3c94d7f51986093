"""Checks gpuhooks on a real GPU against figures that don't come from it. It only observes."""
