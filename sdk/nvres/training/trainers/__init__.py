"""Other people's trainers: reporting their steps and saves."""
