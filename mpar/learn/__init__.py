"""Lessons. Each is one file in a folder here, to run, copy and edit."""
