"""Starts mpar.minimal, a whole parallel step in a few short files. To read them, begin at mpar/minimal/__init__.py.

mpirun -n 8 python examples/one_page.py
"""

import sys

from mpar.minimal.__main__ import main

sys.exit(main())
