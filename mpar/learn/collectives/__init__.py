"""Collectives written from send and receive."""
