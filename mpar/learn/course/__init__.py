"""The course: a student rebuilds mpar.minimal, and a grader marks each exercise by itself.

exercises.py    what is cut from mpar.minimal, and each exercise's task
labs/           three exercises that go beyond it, with their solutions
handout.py      `mpar learn start`
grader.py       `mpar learn grade`, which launches a trial for each exercise and number of ranks
trial.py        one rank of a trial
package.py      mpar.minimal, with the student's answer to one exercise in it
ledger.py       what each function has sent, beside what it may send
training.py     the trials that train, for a golden pack to judge
algorithms.py   the trials of the two labs that are algorithms by themselves
"""
