"""Groups of ranks, the transports under them, and the record of their calls. Start with group.py."""
