"""What runs inside a training process. Start at `runtime.py`, whose Runtime owns the rest."""
