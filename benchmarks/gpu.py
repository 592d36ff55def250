"""Runs the one-GPU benchmarks: `python benchmarks/gpu.py [PART]... [--tiny]`. docs/performance.md has the method.

Each part has a process of its own, so it finds the GPU empty, and its failure does not stop the others.
`--tiny` runs the same code at a tiny shape, on a CPU too. It shows that the code works, and its figures mean nothing.
"""

import argparse
import multiprocessing
import os
import sys
import time

import torch

PARTS = "mfu", "0.6B", "8B", "kernels"


def run_part(part: str, is_tiny: bool) -> None:
    """Runs one part. It imports only what that part needs, so that a broken import fails no other."""
    if part == "mfu":
        from gpu_mfu import compare_mfu

        compare_mfu(is_tiny)
    elif part == "kernels":
        from gpu_kernels import compare_kernels

        compare_kernels(is_tiny)
    else:
        from gpu_finetuning import compare_epochs

        compare_epochs(part, is_tiny)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}. The default is all.")
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"There is no part {min(unknown)}. Choose from {', '.join(PARTS)}.")
    # With several GPUs visible, transformers' Trainer would use them all.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(CUDA_VISIBLE_DEVICES=first, HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    if not (arguments.tiny or torch.cuda.is_available()):
        sys.exit("torch sees no GPU here. To try the code on a CPU: python benchmarks/gpu.py --tiny")

    failed = []
    for part in arguments.parts or PARTS:
        print(f"\n== {part}, with torch {torch.__version__}", flush=True)
        started = time.perf_counter()
        process = multiprocessing.get_context("spawn").Process(target=run_part, args=(part, arguments.tiny))
        process.start()
        process.join()
        print(f"That part took {time.perf_counter() - started:.0f} s.", flush=True)
        if process.exitcode:
            failed.append(part)
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
