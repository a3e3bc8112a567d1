"""Distributed tensors for a user's own programs: placements, resharding, and splitting fused weights."""
