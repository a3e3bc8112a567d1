"""A dry run: the real layers and optimizer, on arrays that have no values, over a transport that sends nothing.

What a job would send, compute and hold is read off that run, so no formula for any of them is written twice.
"""
