"""The parts of the job screen. Each says what it wants of a frame, and draws that."""
