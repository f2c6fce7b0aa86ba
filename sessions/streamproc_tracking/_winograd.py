"""3 x 3 convolutions in a quarter of the multiplications, for ONNX Runtime, whose own are direct.

This is Winograd's minimal filtering, F(4 x 4, 3 x 3): a 6 x 6 tile of the input and the filter are moved to
a basis in which convolving them is 36 products, and the result is moved back to a 4 x 4 tile of the output.
"""

import torch
from torch import Tensor, nn

# Narrower layers lose more on changing basis than they save; wider ones, on weights 4 times as large.
_CHANNELS = range(128, 513)


def use_winograd(model: nn.Module) -> None:
    """Replace the convolutions that gain by it. The model then takes batches of one only."""
    for parent in list(model.modules()):
        for name, conv in parent.named_children():
            if type(conv) is not nn.Conv2d or conv.in_channels not in _CHANNELS:
                continue
            form = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
            if form == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros"):
                setattr(parent, name, _Winograd(conv))


class _Winograd(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        to_input, to_filter, to_output = (torch.kron(basis, basis) for basis in _bases())
        filters = torch.einsum("tk,oik->toi", to_filter, conv.weight.detach().double().flatten(2))
        self.filters, self.to_input, self.to_output = (
            nn.Parameter(each.float().contiguous(), requires_grad=False)
            for each in (filters, to_input, to_output)
        )
        self.bias = conv.bias

    def forward(self, x: Tensor) -> Tensor:
        # With channels last, cutting tiles and joining them again only ever copies whole rows.
        _, outputs, inputs = map(int, self.filters.shape)
        height, width = x.shape[2:]
        down, across = (height + 3) // 4, (width + 3) // 4
        pixels = torch.cat([x.permute(0, 2, 3, 1).reshape(-1, inputs), torch.zeros(1, inputs)])

        ys = (torch.arange(-1, 5)[:, None] + 4 * torch.arange(down)).view(6, 1, -1, 1)
        xs = (torch.arange(-1, 5)[:, None] + 4 * torch.arange(across)).view(1, 6, 1, -1)
        inside = ((ys >= 0) & (ys < height)) & ((xs >= 0) & (xs < width))
        # What lies outside the image is read from the row of zeros at the end.
        tiles = pixels.index_select(0, torch.where(inside, ys * width + xs, height * width).flatten())

        tiles = (self.to_input @ tiles.view(36, -1)).view(36, -1, inputs)
        # The filters go on the left, because ONNX Runtime repacks the right operand on every call.
        products = self.filters @ tiles.transpose(1, 2)
        tiles = (
            (self.to_output @ products.view(36, -1))
            .view(16, outputs, -1)
            .transpose(1, 2)
            .reshape(-1, outputs)
        )

        ys, xs = torch.arange(height)[:, None], torch.arange(width)
        places = ((ys % 4 * 4 + xs % 4) * down + ys // 4) * across + xs // 4
        pixels = tiles.index_select(0, places.flatten())
        if self.bias is not None:
            pixels = pixels + self.bias
        return pixels.view(1, height, width, outputs).permute(0, 3, 1, 2)


def _bases() -> tuple[Tensor, Tensor, Tensor]:
    """The changes of basis in one dimension: polynomials taken at five points and at infinity."""
    points = torch.tensor([0, 1, -1, 2, -0.5], dtype=torch.float64)

    def powers(count: int) -> Tensor:
        return torch.cat([points[:, None] ** torch.arange(count), torch.eye(count, dtype=torch.float64)[-1:]])

    return powers(6).inverse().T.contiguous(), powers(3), powers(4).T.contiguous()
