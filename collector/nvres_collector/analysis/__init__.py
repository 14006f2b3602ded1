"""What is wrong with a job, and what that costs. It uses no socket, thread, clock or file."""
