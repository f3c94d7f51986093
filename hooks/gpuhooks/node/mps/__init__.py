"""The MPS daemons that the live claims call for."""
