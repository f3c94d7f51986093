"""Config, device filters and a request make a Plan. No I/O but loading."""
