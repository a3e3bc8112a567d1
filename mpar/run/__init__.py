"""Around the trainer: setting a run up, and the observers that log it, save it and check it."""
