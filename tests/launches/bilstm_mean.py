import torch

from hetkern.kernels.bilstm_mean import bilstm_mean_bwd, bilstm_mean_fwd
from hetkern.ops.lstm_weights import pack_weights
from tests.ops.bilstm_cases import make_case


def launch():
    for dtype, hidden, exact in (torch.float32, 64, False), (torch.float32, 64, True), (torch.bfloat16, 128, False):
        lstm, x, neighbours = make_case("cpu", dtype, rows=64, width=2 * hidden, hidden=hidden)
        weights = pack_weights(list(lstm.parameters()), dtype)
        out, saved = bilstm_mean_fwd(x, neighbours, weights, hidden, exact, True)
        bilstm_mean_bwd(out, x, neighbours, weights, saved, True)
