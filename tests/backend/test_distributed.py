"""DDP, FSDP2 and SyncBatchNorm against eager: two gloo ranks on the CPU, and one NCCL rank on a GPU."""

import copy
import datetime
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.backend.support import Place


class Block(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.linear, self.norm = nn.Linear(inputs, 512, bias=False), nn.BatchNorm1d(512)

    def forward(self, x):
        return nn.functional.silu(self.norm(self.linear(x)))


def device_of(model):
    return next(model.parameters()).device.type


def data_parallel(model):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(device_of(model), (dist.get_world_size(),))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model


def synchronised(model):
    """torch runs SyncBatchNorm's training mode only on a GPU."""
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    return data_parallel(model) if device_of(model) == "cuda" else model.eval()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def compare(place, wrap, rank):
    torch.compiler.reset()
    torch.manual_seed(0)
    # Its weights fill several buckets, so Dynamo splits the graph for DDP as it does a real model's.
    model = nn.Sequential(Block(8), Block(512), Block(512)).to(place.device)
    ours, eager = wrap(copy.deepcopy(model)), wrap(model)
    compiled = place.compile(ours)
    torch.manual_seed(1 + rank)
    for _ in range(3):
        x, seen = place.randn(32, 8), []
        for run in (compiled, eager):
            run.zero_grad()
            loss = run(x).square().mean()
            loss.backward()
            seen.append([loss, *(whole(p.grad) for p in run.parameters()), *run.buffers()])
        torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4, msg=lambda text: f"{wrap.__name__}: {text}")
    place.assert_fused("forward", "backward")
    assert wrap is not data_parallel or len(place.graphs) > 2


def run_rank(rank, ranks, rendezvous, places):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    library = "nccl" if places == ["gpu"] else "gloo"
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group(library, rendezvous, timeout, world_size=ranks, rank=rank)
    try:
        for name in places:
            for wrap in (data_parallel, sharded, synchronised):
                compare(Place(name), wrap, rank)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("ranks", "places"),
    [(2, ["aten", "emulator"]), pytest.param(1, ["gpu"], marks=pytest.mark.gpu)],
    ids=["gloo", "nccl"],
)
def test_parallel_models_match_eager(ranks, places, tmp_path):
    rendezvous = (tmp_path / "rendezvous").as_uri()
    torch.multiprocessing.spawn(run_rank, (ranks, rendezvous, places), ranks)
