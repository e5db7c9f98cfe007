"""A real Dask scheduler and its workers, on loopback."""

import contextlib
import subprocess
import sys

from tests.launch.jobs import free_port

_WAIT = "import sys, distributed; distributed.Client(sys.argv[1], timeout=120).wait_for_workers(int(sys.argv[2]), 120)"


@contextlib.contextmanager
def dask_cluster(folder, workers=2):
    port = free_port()
    address, local = f"tcp://127.0.0.1:{port}", ["--host", "127.0.0.1", "--no-dashboard"]
    local += ["--dashboard-address", "127.0.0.1:0"]
    worker = ["worker", address, *local, "--nthreads", "1", "--no-nanny", "--local-directory", str(folder)]
    processes = [
        subprocess.Popen([sys.executable, "-m", "dask", *words], cwd=folder, stderr=subprocess.DEVNULL)
        for words in (["scheduler", "--port", str(port), *local], *[worker] * workers)
    ]
    try:
        subprocess.run([sys.executable, "-c", _WAIT, address, str(workers)], check=True)
        yield address
    finally:
        for process in processes:
            process.kill()
            process.wait()
