"""Times sections and steps on the training thread, and hands them to the link in batches."""
