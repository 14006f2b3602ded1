"""Scenarios for an asynchronous device. They run on a CUDA card, and skip where there is none.

With TEST_DEVICE=stand-in they run on the CPU, on the device in `stand_in/`.
"""

import os

ON_STAND_IN = os.environ.get("TEST_DEVICE") == "stand-in"
