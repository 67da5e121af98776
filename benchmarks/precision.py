"""The `worldmodel` command with bfloat16's rounding, on a processor that has no bfloat16.

    python benchmarks/precision.py demo --out runs/rounded --seed 0

Hardware rounds a product's two inputs and its result, and sums in float32. So does this, forwards and
backwards, in the layers; SOAP's rotations stay in float32. It shows what bfloat16 does to learning,
and nothing about speed.
"""

import sys

from worldmodel.cli import main
from worldmodel.core.nn import compute


def rounded(values):
    return values.bfloat16().float()


if __name__ == "__main__":
    compute.fast_product = lambda x, weight: rounded(rounded(x) @ rounded(weight))
    # The compiler would drop the round trips.
    sys.exit(main([*sys.argv[1:], "--compute.compile", "false"]))
