"""Who is to blame for a hang or a death, and the words for it. It is pure."""
