"""Prints the marks of the libraries that this process and a spawned child end up with."""

import multiprocessing
import os


def marks():
    import torchvision

    return sorted({*torchvision.torch.marks().values(), torchvision.torch.helper()})


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        child = pool.apply(marks)
    print("marks", marks(), child, os.environ.get("PASSED_ON"))
