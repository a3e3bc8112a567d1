"""Shared by the tests: awkward models and data, and ways to launch ranks under a time limit."""
