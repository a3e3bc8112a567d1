"""Judging what `golden record` has seen of a script. None of this needs PyTorch."""
