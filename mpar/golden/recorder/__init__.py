"""`golden record`, which runs inside a PyTorch script. No hook here changes a tensor of the script's.

Start with recorder.py, which says what stands in for which of PyTorch's functions. Those are in forward.py, backward.py
and update.py, and they write to log.py's log. tape.py keeps the operators of the forward pass, in graph.py's graph.
"""
