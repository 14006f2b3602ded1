"""Has Inductor launch its kernels through Triton's launcher, which releases the GIL.

Inductor's own holds it. Behind a collective that never ends, the launch queue fills and a launch
blocks, so no Python thread could abort that collective.
"""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

VARIABLE = "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"
_SETTING = "use_static_cuda_launcher"


@contextmanager
def turned_off() -> Iterator[None]:
    """For what is compiled meanwhile, unless the user has chosen with the variable."""
    # Torch reads the variable only on this import, so setting it could not be undone.
    config = importlib.import_module("torch._inductor.config")
    if VARIABLE in os.environ or not hasattr(config, _SETTING):
        yield
        return
    # A setting may hold for one thread only, and autograd's threads compile the backward pass.
    with config.patch(_SETTING, False), patch.object(config._config[_SETTING], "default", False):
        yield
