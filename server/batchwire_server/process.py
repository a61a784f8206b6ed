"""Settings for the server's own processes, made before any numeric library loads."""

import ctypes
import os
import platform

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "RAYON_NUM_THREADS",
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    # The workers are the parallelism; threads inside them would only fight over the same cores.
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    if platform.libc_ver()[0] == "glibc":
        # Otherwise every image and message is mapped anew, and page faults cost more than copies.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
