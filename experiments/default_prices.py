"""Regenerate the packaged default prices for the vector target in use.

    python experiments/default_prices.py
    experiments/on avx2 python experiments/default_prices.py
    experiments/on portable python experiments/default_prices.py

Run it after changing a kernel or a backend's counted work, with nothing else running.
"""

import argparse

import torch

from sparsekit.calibration.run import measure_section
from sparsekit.planning.prices import default_file
from sparsekit.planning.profiles import Profile, encode, this_machine

SHARES = {torch.float32: 0.4, torch.bfloat16: 0.3, torch.float16: 0.2, torch.float64: 0.1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="of timing, in all")
    seconds = parser.parse_args().seconds
    sections = []
    for dtype, share in SHARES.items():
        sections.append(measure_section(dtype, seconds * share, guide=None))
        print(f"{dtype}: held-out error {sections[-1].held_out_error:.0%}", flush=True)
    default_file().write_bytes(encode(Profile(this_machine(), tuple(sections))))


if __name__ == "__main__":
    main()
