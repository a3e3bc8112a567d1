"""Starting a job and ending it, well or badly. A training step calls nothing here.

start.py      joining the ranks that a launcher started
cores.py      each rank's share of its node
world.py      the job's groups, and leaving them together
signals.py    a request to save and stop
watchdog.py   a deadline for every wait
channel.py    the watchdogs' messages to each other
hang.py       the report on a live job
standstill.py the cause of any hang, from who waits for whom
abort.py      ending a job that cannot go on
"""
