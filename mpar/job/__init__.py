"""From what a user asked for to a job: options, flags, other trainers' JSON, and fitting them to the ranks."""
