"""`nvres.attribution.straggler` is `nvres.straggler`, where newer NVRx scripts look for it."""

import sys

from nvres import straggler

__all__ = ["straggler"]

for _name, _module in list(sys.modules.items()):
    if f"{_name}.".startswith("nvres.straggler."):
        sys.modules[_name.replace("nvres", __name__, 1)] = _module
