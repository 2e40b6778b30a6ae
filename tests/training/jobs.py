"""Starting real processes, on gloo over loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support import ENV


def launch(*calls, torchrun=None, machines=(".",), fails=False, checks="ranks"):
    """Run `calls` from the module `checks`, with one `torchrun` agent in each of the folders `machines`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    environment = ENV | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    with ExitStack() as stack:
        jobs = []
        for index, folder in enumerate(machines):
            Path(folder).mkdir(exist_ok=True)
            agent = [
                *("-m", "torch.distributed.run", f"--nproc-per-node={torchrun}", f"--nnodes={len(machines)}"),
                *(f"--node-rank={index}", "--master-addr=127.0.0.1", f"--master-port={port}"),
            ]
            command = [sys.executable, *(agent if torchrun else []), "-m", f"tests.training.{checks}", *calls]
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            job = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True)
            stack.callback(_stop, job, log)
            jobs.append((job, log))
        outputs = []
        for job, log in jobs:
            job.wait(timeout=240)
            log.seek(0)
            outputs.append(log.read())
            assert (job.returncode != 0) == fails
            assert fails or all(f"passed {call}" in outputs[-1] for call in calls)
    return "\n".join(outputs)


def _stop(job, log):
    if job.poll() is None:
        os.killpg(job.pid, signal.SIGTERM)
        job.wait()
    log.seek(0)
    print(log.read())
