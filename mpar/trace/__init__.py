"""Recording every call and span of a job, and reading the record."""

from mpar.trace.writer import record

__all__ = ["record"]
