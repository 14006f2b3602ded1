"""The versions of what this process has loaded. To read them initialises nothing."""

import sys
from contextlib import suppress
from pathlib import Path

from nvres.wire import limits
from nvres.wire.text import clip

_PACKAGES = (
    "nvres",
    "torch",
    "transformers",
    "accelerate",
    "lightning",
    "pytorch_lightning",
    "deepspeed",
    "ray",
)
_DRIVER = Path("/sys/module/nvidia/version")


def loaded_versions() -> tuple[tuple[str, str], ...]:
    """With their names. What the script has not imported, or the host lacks, is left out."""
    found: dict[str, object] = {"python": sys.version.partition(" ")[0]}
    for name in _PACKAGES:
        found[name] = getattr(sys.modules.get(name), "__version__", None)
    with suppress(OSError):
        found["driver"] = _DRIVER.read_text().strip()
    if cuda := getattr(sys.modules.get("torch.version"), "cuda", None):
        found["cuda"], found["nccl"] = cuda, _nccl()
    return tuple((name, clip(str(each), limits.NAME_CHARS)) for name, each in found.items() if each)


def _nccl() -> str | None:
    with suppress(Exception):  # A version is never worth a job.
        from nvres.torch_private.nccl_environment import version  # It needs torch to be loaded.

        return ".".join(map(str, version() or ()))
    return None
