"""Times a tiny operator called from Python, in turns with the same call of PyTorch.

python benchmarks/call_overhead.py cpu|cuda
"""

import json
import sys
import timeit
from types import ModuleType

import torch

import tenon

CALLS = 2000


def main(device: str) -> None:
    x, y, out = torch.randn(3, 4, 16, device=device).unbind()
    libraries: dict[str, ModuleType] = {"tenon": tenon.ops, "torch": torch}
    for statement in ("add(x, y, out=out)", "add(x, y)", "argmax(x, 1)"):
        best = dict.fromkeys(libraries, float("inf"))
        for _ in range(15):
            for name, library in libraries.items():
                names = {"add": library.add, "argmax": library.argmax, "x": x, "y": y, "out": out}
                best[name] = min(best[name], timeit.timeit(statement, globals=names, number=CALLS))
                out.cpu()  # Drains a GPU's queue.
        print(
            json.dumps({"call": statement, "us": {name: round(span / CALLS * 1e6, 2) for name, span in best.items()}})
        )


if __name__ == "__main__":
    main(sys.argv[1])
