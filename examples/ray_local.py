"""What the Ray examples share: a compiled model, and a cluster on this machine that talks to no other."""

import contextlib
import os
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import cupola

FEATURES, LARGEST_BATCH = 64, 32


def make_model() -> nn.Module:
    """Stands for your own."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(FEATURES, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 10)).eval()


def compile_for_batches(model: nn.Module) -> cupola.CompiledModule:
    sizes = cupola.Input(min_shape=(1, FEATURES), opt_shape=(8, FEATURES), max_shape=(LARGEST_BATCH, FEATURES))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    compiled: cupola.CompiledModule = cupola.compile(model.to(device), inputs=[sizes])
    return compiled


@contextlib.contextmanager
def local_cluster(cpus: int) -> Iterator[None]:
    """Starts Ray on loopback. To use a cluster of your own, call ray.init(address) instead."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        # Ray asks the metadata services of three clouds where it runs, even with usage statistics and the dashboard
        # off, unless it finds this file in the home folder.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Despite its name this holds on Linux too. Without it, Ray finds its own address by connecting a socket
            # to a public name server, and listens on every interface.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        with mock.patch.dict(os.environ, environment):
            import ray  # only now, because it reads its environment when it is imported

            if ray._private.ray_constants.ENABLE_RAY_CLUSTER:
                raise RuntimeError("Ray was imported before local_cluster could keep it to loopback")
            ray.init(
                address="local",
                num_cpus=cpus,
                resources={"TPU": 0},  # or else a machine that seems to have one asks Google's metadata service
                include_dashboard=False,
                object_store_memory=256 << 20,
                _temp_dir=home,
            )
            try:
                yield
            finally:
                ray.shutdown()
