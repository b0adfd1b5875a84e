"""`python -m tests.worker.gpu.rehearsal MODULE FLAGS` runs a module on pretend GPUs."""

import os
import runpy
import sys

if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.worker.gpu.pretend import Gpus

    del sys.argv[0]
    gpus = Gpus(memory=1 << 30)
    gpus.matmul_cost = 0.1
    with gpus.install(setattr):
        runpy.run_module(sys.argv[0], run_name="__main__")
