"""One node's part in a Slurm job on several: `python -m trainer.launch.slurm_node REPLICAS VERB ...` runs torchrun.

It ends with the replicas' exit status, where torchrun itself would print a traceback and end with 1.
"""

import logging
import os
import subprocess
import sys

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def main(replicas: int, words: list[str]) -> int:
    """`replicas` are those on this node, or 0 for one on each of its GPUs."""
    options = {
        "nnodes": os.environ["SLURM_JOB_NUM_NODES"],
        "node-rank": os.environ["SLURM_NODEID"],
        "nproc-per-node": replicas or torch.cuda.device_count() or 1,
        "master-addr": _first_nodes_address(),
        "master-port": 20_000 + int(os.environ["SLURM_JOB_ID"]) % 10_000,  # jobs may share a node
    }
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "3600")  # Slurm decides how long a save may take
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    arguments = [*(f"--{name}={value}" for name, value in options.items()), "-m", "trainer", *words]
    try:
        torchrun.run(torchrun.parse_args(arguments))
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        status = error.get_first_failure()[1].exitcode
        return status if status > 0 else 128 - status
    return 0


def _first_nodes_address() -> str:
    def ask(*command: str) -> str:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]

    node = ask("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"])
    return ask("sinfo", "--noheader", f"--nodes={node}", "--format=%o")  # a node's name need not be a host's


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
