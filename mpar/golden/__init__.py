"""The referee: does another stack, or a PyTorch script, take its steps right?

Start with judge.py, the one loop over a step's links. form.py has the form that every candidate is read into, and
replay.py works out what each of its tensors should be. A pack gives one kind of case (packs/), and a script that
recorder/ has watched gives the other (recording/). After a difference, causes/ looks for what made it.
suite/ is a fixed table of packs.
"""

from mpar.golden.dump import Dump, Reference, cases

__all__ = ["Dump", "Reference", "cases"]
