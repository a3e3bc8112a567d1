"""Ways to hang a job."""
