import copy
import re

import pytest
import torch
import torch.nn.functional as F

from tests.backend.support import kernel_names

LIBRARY_BATCH_NORM = re.compile(r"batch_?norm|\bbn_|_bn_|bn_(fw|bw)", re.I)


def trainer(model, run, images, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
    scaler = torch.amp.GradScaler("cuda", init_scale=256.0)

    def train_step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = F.cross_entropy(run(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return train_step


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_resnet50_trains_as_eager_does_with_batch_norm_in_our_kernels(mode):
    torchvision = pytest.importorskip("torchvision")
    # Each block starts near the identity. That keeps rounding differences from growing as training goes on.
    model = torchvision.models.resnet50().cuda()
    for block in model.modules():
        if isinstance(block, torchvision.models.resnet.Bottleneck):
            torch.nn.init.constant_(block.bn3.weight, 0.1)
    reference = copy.deepcopy(model)
    batch = torch.randn(32, 3, 128, 128, device="cuda"), torch.randint(1000, (32,), device="cuda")
    ours = trainer(model, torch.compile(model, backend="fxpasses", mode=mode), *batch)
    eager = trainer(reference, reference, *batch)
    losses, expected = ([train_step() for _ in range(30)] for train_step in (ours, eager))

    assert expected[-1] < 0.7 * expected[0], expected
    assert losses[0] == pytest.approx(expected[0], rel=2e-3)
    assert losses == pytest.approx(expected, abs=0.05 * expected[0])
    assert model.bn1.num_batches_tracked == 30
    torch.testing.assert_close(model.bn1.running_var, reference.bn1.running_var, rtol=0.1, atol=0.01)
    assert any(map(LIBRARY_BATCH_NORM.search, kernel_names(eager)))
    names = kernel_names(ours)
    assert sum(name.startswith("fxp_") for name in names) >= 2 * 49
    assert not [name for name in names if not name.startswith("fxp_") and LIBRARY_BATCH_NORM.search(name)]
