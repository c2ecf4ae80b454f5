"""Measure the packaged prices, on any one host, with nothing else running.

    python experiments/default_prices.py --backend NAME ...    a new or changed backend
    python experiments/default_prices.py                       this kind of CPU's whole file
    experiments/on avx2 python experiments/default_prices.py   likewise, for narrower vectors
    python experiments/default_prices.py --device cuda         the one file for all GPUs

Only this kind of CPU's file is written. A named backend is timed beside the others, and put on the
scale of the machine that the file came from. Other kinds of CPU take it from there.
"""

import argparse
import dataclasses

from sparsekit.backends.registry import BACKENDS
from sparsekit.calibration import gpu
from sparsekit.calibration.run import measure_section
from sparsekit.host import devices
from sparsekit.planning import packaged
from sparsekit.planning.cost_model import packing
from sparsekit.planning.prices import MATRIX_MODELS
from sparsekit.planning.profiles import Profile, decode, encode, this_machine
from sparsekit.weights.formats import FORMATS


def with_backends(profile, measured, backends):
    """The packaged profile, with these backends' models taken from the measured sections."""
    names = {*backends, *(packing(BACKENDS[name].layout.name) for name in backends)}
    names |= MATRIX_MODELS if names & MATRIX_MODELS else set()
    sections = {section.dtype: section for section in profile.sections}
    for new in measured:
        if new.dtype not in sections:  # a new format, which takes its scale from the first
            scales = measured[0], sections[packaged.FULLEST]
            sections[new.dtype] = packaged.on_scale_of(new, *scales)
            continue
        old = sections[new.dtype]
        carried = {n: m for n, m in packaged.carried_over(new, old).items() if n in names}
        sections[new.dtype] = dataclasses.replace(old, models={**old.models, **carried})
    return dataclasses.replace(profile, sections=tuple(sections.values()))


def gpu_prices(device, seconds, names=("float32", "bfloat16", "float16", "int8")):
    """Without the libraries' 2:4, which differs by card, or CSR in 16 bits, which never pays."""
    sections = []
    for name in names:
        section = gpu.measure_section(
            FORMATS[name], seconds / len(names), devices.checked(device), {}
        )
        kept = "dense", "triton_", *["torch_csr"] * (name == "float32")
        models = {n: model for n, model in section.models.items() if n.startswith(kept)}
        sections.append(dataclasses.replace(section, models=models))
        print(f"{name}: held-out error {section.held_out_error:.0%}", flush=True)
    return Profile(this_machine(), tuple(sections))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, metavar="NAME")
    parser.add_argument("--seconds", type=float, default=300, help="of timing, in all")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if arguments.device != "cpu":
        return packaged.GPU_FILE.write_bytes(
            encode(gpu_prices(arguments.device, arguments.seconds))
        )
    measured, file = [], packaged.own_file()
    named = [BACKENDS[name] for name in arguments.backend or BACKENDS]
    wanted = {packaged.FULLEST, *(each.name for backend in named for each in backend.formats)}
    if set(arguments.backend or BACKENDS) <= MATRIX_MODELS:
        wanted = {packaged.FULLEST}
    formats = [each for each in FORMATS.values() if each.name in wanted]
    for each in formats:
        seconds = arguments.seconds / len(formats)
        measured.append(measure_section(each, seconds, guide=None))
        print(f"{each.name}: held-out error {measured[-1].held_out_error:.0%}", flush=True)
    if arguments.backend:
        profile = with_backends(decode(file.read_bytes()), measured, arguments.backend)
    else:
        profile = Profile(this_machine(), tuple(measured))
    file.write_bytes(encode(profile))


if __name__ == "__main__":
    main()
