"""Run the README's first example as it is written, and keep what it prints.

python experiments/readme.py
"""

import contextlib
import io
import os
import re
import time

os.environ["THP_MEM_ALLOC_ENABLE"] = "0"  # as users run: a model's own tensors get no huge pages

import common


def main() -> None:
    page = (common.DATA.parent / "README.md").read_text("utf-8")
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], {})
    print(f"\nThe whole example took {time.perf_counter() - start:.0f} s.", file=printed)
    common.result_path("readme", ".txt").write_text(printed.getvalue(), "utf-8")
    print(printed.getvalue())


if __name__ == "__main__":
    main()
