"""What operators are shown of a job, live or from its journal. No socket, thread or clock."""
