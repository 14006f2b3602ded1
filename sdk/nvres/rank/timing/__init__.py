"""Times sections and steps: `Recorder` collects them, and `Watcher` hooks torch's calls."""
