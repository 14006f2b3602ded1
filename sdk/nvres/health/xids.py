"""What the driver's Xid error numbers mean for a job, after NVIDIA's Xid catalog."""

HARDWARE = frozenset({46, 48, 62, 64, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158})
"""The GPU needs a reset, or its host a reboot."""

CONTAINED = 94
PROCESS = frozenset({8, 11, 13, 25, 31, 32, 68, 69, CONTAINED})
"""Some process on the GPU is broken. Whether it is this one, only the CUDA check can tell."""

ASK_THE_DRIVER = frozenset({74, 109, *range(144, 151), 154})
"""Fatal or not, as the recovery action says. A program that hangs the GPU causes 109 too."""

_MEANINGS = {
    13: "exception in a kernel",
    31: "illegal memory access",
    43: "a kernel was stopped",
    45: "clean-up after another error",
    48: "double-bit ECC error",
    63: "memory row remapped",
    64: "memory row remapping failed",
    79: "fell off the bus",
    92: "many single-bit ECC errors",
    94: "contained memory error",
    95: "uncontained memory error",
    109: "context switch timed out",
    119: "GSP firmware timed out",
    120: "GSP firmware error",
    140: "unrecovered ECC error",
    154: "recovery action changed",
    **dict.fromkeys((74, *range(144, 151)), "NVLink error"),
}


def describe(xid: int) -> str:
    meaning = _MEANINGS.get(xid) or ("a program's error" if xid in PROCESS else None)
    return f"Xid {xid} ({meaning})" if meaning else f"Xid {xid}"
