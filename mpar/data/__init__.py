"""Data sets, and which sample goes to which rank."""
