"""Taking, listing and releasing holds, which needs no root."""
