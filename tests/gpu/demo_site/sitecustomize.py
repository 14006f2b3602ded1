"""On PYTHONPATH, with TEST_DEVICE=stand-in, this folder gives the demo's job the stand-in."""

import sys

if "nvres.demo_job" in sys.orig_argv:
    import tests.gpu.device  # noqa: F401
