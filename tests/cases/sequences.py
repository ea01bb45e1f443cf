"""Recurrent layers."""

from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from support import Net, floats

from .table import between, module_case


def _last_state(x, layer):
    lengths = (x[:, :, 0] > 0).sum(0).clamp(min=1)
    return layer(pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False))[1]


module_case("packed_gru", Net(_last_state, layer=nn.GRU(3, 4)), floats(5, 2, 3), **between((1, 2, 3), (7, 2, 3)))
