"""Times a matrix product and checks its result. Run as a program, it uses the first CUDA device."""

import json
import statistics
import time

import torch

_PRODUCTS_PER_ROUND = 10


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
