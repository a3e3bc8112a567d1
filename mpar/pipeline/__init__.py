"""Pipeline schedules as data, a simulator for them, and the one runner that executes them."""
