"""Times a matrix product and checks its result. Run as a program, it uses the first CUDA device."""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress

import torch

from nvres.wire.errors import NvresError

COMMAND = (sys.executable, "-m", "nvres.health.matmul")
_TIMEOUT_SECONDS = 120.0
_PRODUCTS_PER_ROUND = 10


def measure_in_subprocess(uuid: str) -> float:
    """Gives a GPU's operations per second. Raises NvresError if it crashes, hangs or is wrong."""
    child = subprocess.Popen(
        COMMAND,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": uuid},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    try:
        output, stderr = child.communicate(timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
        with suppress(subprocess.TimeoutExpired):  # One stuck in the driver does not die.
            child.communicate(timeout=1)
        raise NvresError(f"did not finish a matrix product in {_TIMEOUT_SECONDS:g} s") from None
    if child.returncode:
        errors = [line for line in stderr.splitlines() if "Error" in line.partition(":")[0]]
        why = errors[-1] if errors else f"exit code {child.returncode}"
        raise NvresError(f"could not run a matrix product: {why}")
    rate, is_right = json.loads(output.splitlines()[-1])
    if not is_right:
        raise NvresError("got a matrix product wrong")
    return float(rate)


def measure(device: torch.device, size: int = 8192, seconds: float = 2.0) -> tuple[float, bool]:
    """Operations per second, and whether the product was right."""
    # Sums of -1, 0 and 1 stay small enough to be exact in half precision.
    left, right = torch.randint(-1, 2, (2, size, size), device=device, dtype=torch.float16)
    product = torch.empty_like(left)
    rounds: list[float] = []
    while len(rounds) < 4 or sum(rounds[1:]) < seconds:
        began = time.perf_counter()
        for _ in range(_PRODUCTS_PER_ROUND):
            torch.mm(left, right, out=product)
        product[0, 0].item()  # Waits for the device.
        rounds.append(time.perf_counter() - began)
    warm = statistics.median(rounds[len(rounds) // 2 :])
    return 2 * size**3 * _PRODUCTS_PER_ROUND / warm, is_product(left, right, product)


def is_product(left: torch.Tensor, right: torch.Tensor, product: torch.Tensor) -> bool:
    """Freivalds' test, which needs no second matrix product."""
    probe = torch.randint(1, 1000, (len(left),), device=left.device, dtype=torch.float64)
    return torch.equal(product.double() @ probe, left.double() @ (right.double() @ probe))


if __name__ == "__main__":
    print(json.dumps(measure(torch.device("cuda"))))
