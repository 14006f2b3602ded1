"""The folder that holds the secret, connection files and journals."""

import os
from pathlib import Path


def home() -> Path:
    if chosen := os.environ.get("NVRES_HOME"):
        return Path(chosen).expanduser().absolute()
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(state).expanduser() / "nvres"


def private_folder(name: str = "") -> Path:
    """A folder in the home, made for its owner alone if it is missing."""
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = home() / name
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder
