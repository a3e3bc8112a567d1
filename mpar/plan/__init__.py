"""What a job would hold, send and take, worked out without launching it."""
