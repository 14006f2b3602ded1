"""`nvres-run` inside the namespaces of the process in ON_HOST, as a script for the zygote."""

import ctypes
import os

from nvres.launch.cli import main

holder, folder = os.environ.pop("ON_HOST"), os.getcwd()  # noqa: PTH109
for namespace in [os.open(f"/proc/{holder}/ns/{k}", os.O_RDONLY) for k in ("net", "uts", "mnt")]:
    assert ctypes.CDLL(None).setns(namespace, 0) == 0
    os.close(namespace)
os.chdir(folder)
main()
