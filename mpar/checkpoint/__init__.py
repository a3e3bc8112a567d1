"""Checkpoints: rank-local safetensors files and an index of their blocks. Any layout can load any other's."""

from mpar.checkpoint.state_dict import gather_state_dict, load, save

__all__ = ["gather_state_dict", "load", "save"]
