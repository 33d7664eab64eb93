"""The layers of the two diarization networks in PyTorch, with random weights, as a peer in speed.

Each batch norm that follows a convolution is folded into it, and the sinc filters are a plain
convolution, as one would do before serving them.
"""

import torch
from torch import nn
from torch.nn import functional


class Segmentation(nn.Module):
    """pyannote's PyanNet (Bredin, 2023)."""

    def __init__(self) -> None:
        super().__init__()

        def pooled(n: int) -> list[nn.Module]:
            return [nn.MaxPool1d(3), nn.InstanceNorm1d(n, affine=True), nn.LeakyReLU(inplace=True)]

        self.filters = nn.Sequential(
            nn.InstanceNorm1d(1, affine=True), nn.Conv1d(1, 80, 251, 10, bias=False)
        )
        self.convolutions = nn.Sequential(
            *pooled(80), nn.Conv1d(80, 60, 5), *pooled(60), nn.Conv1d(60, 60, 5), *pooled(60)
        )
        self.lstm = nn.LSTM(60, 128, 4, bidirectional=True, batch_first=True)
        hidden = nn.Linear(256, 128), nn.LeakyReLU(), nn.Linear(128, 128), nn.LeakyReLU()
        self.classifier = nn.Sequential(*hidden, nn.Linear(128, 7), nn.LogSoftmax(-1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.lstm(self.convolutions(self.filters(x).abs_()).mT)[0])


class _Residual(nn.Module):
    def __init__(self, stride: int) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(32, 32, 3, (stride, 1), 1), nn.Conv2d(32, 32, 3, 1, 1)
        self.shortcut = nn.Conv2d(32, 32, 1, (stride, 1)) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def _preactivated(n_in: int, n_out: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm1d(n_in), nn.ReLU(inplace=True), nn.Conv1d(n_in, n_out, 1))


class _Dense(nn.Module):
    def __init__(self, n_in: int, dilation: int) -> None:
        super().__init__()
        self.narrow = _preactivated(n_in, 128)
        self.local = nn.Conv1d(128, 32, 3, padding=dilation, dilation=dilation, bias=False)
        self.gate = nn.Sequential(nn.Conv1d(128, 64, 1), nn.ReLU(), nn.Conv1d(64, 32, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.narrow(x).relu_()
        context = y.mean(-1, keepdim=True) + functional.avg_pool1d(y, 100)
        return torch.cat([x, self.local(y) * self.gate(context).sigmoid_()], 1)


class Speaker(nn.Module):
    """CAM++ (Wang et al., 2023), for 200 frames."""

    def __init__(self) -> None:
        super().__init__()
        first, last = nn.Conv2d(1, 32, 3, 1, 1), nn.Conv2d(32, 32, 3, (2, 1), 1)
        blocks = map(_Residual, (2, 1, 2, 1))
        self.head = nn.Sequential(first, nn.ReLU(inplace=True), *blocks, last, nn.ReLU())
        self.head.to(memory_format=torch.channels_last)
        layers, n = [nn.Conv1d(320, 128, 5, 2, 2), nn.ReLU()], 128
        for count, dilation in [(12, 1), (24, 2), (16, 2)]:
            layers += (_Dense(n + 32 * k, dilation) for k in range(count))
            layers.append(_preactivated(n + 32 * count, n := (n + 32 * count) // 2))
        self.body, self.last = nn.Sequential(*layers, nn.ReLU()), nn.Linear(2 * n, 192)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.body(self.head(x.mT[:, None]).flatten(1, 2))
        return self.last(torch.cat(torch.std_mean(y, -1), 1))
