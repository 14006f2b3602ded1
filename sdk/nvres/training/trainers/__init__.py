"""Other people's trainers: reporting their steps and saves, and keeping their progress."""
