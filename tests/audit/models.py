import torch
from torch import nn


def bn_silu(x, weight, bias, mean, var):
    y, batch_mean, invstd = torch.native_batch_norm(x, weight, bias, mean, var, True, 0.1, 1e-5)
    t = y.float()
    return y, batch_mean, invstd, (t * (1 / (1 + torch.exp(-t)))).to(x.dtype)


def bn_inputs(device="cpu"):
    x = torch.randn(4, 8, 6, 6, device=device).half()
    return x, *(torch.rand(8, device=device) + 0.5 for _ in range(4))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)

    def forward(self, x, scale=2):
        with torch.autocast(x.device.type, torch.float16):
            hidden = self.norm(self.first(x)).tanh() * scale
            logits = self.last(hidden + x.half())
        return {"logits": logits, "count": 3, "loss": logits.float().square().mean()}


def net():
    return Net(), (torch.randn(32, 8),), {"scale": 3}


def small():
    print("building")
    return nn.Sequential(nn.Tanh(), nn.Sigmoid()), torch.randn(16).half()


def only_a_model():
    return Net()
