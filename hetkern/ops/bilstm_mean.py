"""The mean of a Bi-LSTM's outputs over each row's neighbours."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hetkern.backend import choose, kernels
from hetkern.ops.checks import HALF, INTEGERS, check_tensor
from hetkern.ops.lstm_weights import pack_weights, parameters_of, rows_and_slots
from hetkern.ops.neighbour_table import check_neighbours, checked_neighbours_op, narrow_to_table
from hetkern.ops.plain.bilstm_mean import bilstm_mean_plain
from hetkern.ops.recompute import recomputed_gradients


def bilstm_mean(
    lstm: nn.LSTM, x: Tensor, neighbours: Tensor | None = None, backend: str | None = None, *, check: bool = True
) -> Tensor:
    """`lstm(x[neighbours])[0].mean(1)`, with each node projected once and nothing gathered into memory.

    On a GPU, float32 has TF32's precision unless `torch.backends.cudnn.allow_tf32` is off, as in `nn.LSTM`.

    Args:
        lstm: one bidirectional layer. Only its parameters are used, so `batch_first` and hooks play no part.
        x: [nodes, input_size]; or, without `neighbours`, each row's own items, [rows, slots, input_size].
        neighbours: int32 or int64 [rows, slots]. Trailing -1s pad a row, and an empty row gives zeros.
        backend: one of `hetkern.backends()`; by default the fastest for the tensors' device. Sizes that its
            kernels do not take run on torch's LSTM.
        check: refuse an id that is out of range or follows a -1. That waits for the GPU, so it is left out while
            a CUDA graph is captured. Unchecked, such a row gives NaN.

    Returns:
        [rows, 2 * hidden_size], in the dtype of x or of autocast.
    """
    if compiling := torch.compiler.is_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_let_dynamo_read_lstm)
    _check_lstm(lstm)
    parameters, hidden = parameters_of(lstm), lstm.hidden_size
    device, dtype = parameters[0].device, parameters[0].dtype
    autocast = torch.is_autocast_enabled(device.type) and dtype != torch.float64
    _check_inputs(x, neighbours, lstm.input_size, device, (torch.float32, *HALF) if autocast else (dtype,))
    if neighbours is not None:
        if check and compiling:
            neighbours = checked_neighbours_op(neighbours, x.shape[0])
        elif check:
            check_neighbours(neighbours, x.shape[0])
        if x.shape[0] > 2 * neighbours.numel():
            x, neighbours = narrow_to_table(x, neighbours)
    if autocast:
        x = x.to(torch.get_autocast_dtype(device.type))

    exact = _wants_exact(x)
    train = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *parameters))
    fused = not compiling and _fused(x, neighbours, hidden, exact, backend) is not None
    if fused and train:
        return BiLstmMean.apply(x, neighbours, backend, *parameters)
    weights = pack_weights(parameters, x.dtype)
    if compiling:
        return bilstm_mean_op(x, neighbours, weights, hidden, exact, backend, train)[0]
    return _forward(x, neighbours, weights, hidden, exact, backend, train=False)[0]


class BiLstmMean(torch.autograd.Function):
    """The autograd Function behind `hetkern.bilstm_mean`. `parameters` are the LSTM's eight, in torch's order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, neighbours: Tensor | None, backend: str | None, *parameters: Tensor) -> Tensor:
        weights, hidden = pack_weights(parameters, x.dtype), parameters[1].shape[1]
        _check_packed(x, neighbours, weights, hidden)
        ctx.settings = settings = hidden, _wants_exact(x), backend
        out, saved = _forward(x, neighbours, weights, *settings, any(ctx.needs_input_grad))
        ctx.save_for_backward(x, neighbours, weights, *parameters, *saved)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, neighbours, weights, *rest = ctx.saved_tensors
        parameters, saved = rest[:8], rest[8:]
        d_x: Tensor | None
        if torch.is_grad_enabled() or _fused(x, neighbours, *ctx.settings) is None:
            d_x, d_weights = _plain_backward(grad, x, neighbours, pack_weights(parameters, x.dtype))
        else:
            d_x, d_weights = _backward(grad, x, neighbours, weights, saved, ctx.settings[-1], ctx.needs_input_grad[0])
        flat = d_weights.reshape(-1).to(parameters[0].dtype)
        return d_x, None, None, *torch.ops.aten.unflatten_dense_tensors.default(flat, parameters)


def _fused(x: Tensor, neighbours: Tensor | None, hidden: int, exact: bool, backend: str | None) -> Any:
    """The module whose kernels run this call, or None for torch's LSTM."""
    name = choose(backend, x.device, x.dtype)
    if name in ("torch", "cuda") or x.numel() == 0 or math.prod(rows_and_slots(x, neighbours)) == 0:
        return None
    module = kernels(name, "bilstm_mean")
    return module if module.takes(hidden, exact, x.device) else None


def _forward(
    x: Tensor, neighbours: Tensor | None, weights: Tensor, hidden: int, exact: bool, backend: str | None, train: bool
) -> tuple[Tensor, list[Tensor]]:
    module = _fused(x, neighbours, hidden, exact, backend)
    if module is None:
        return bilstm_mean_plain(x, neighbours, weights, hidden).contiguous(), []
    return module.bilstm_mean_fwd(*_contiguous(x, neighbours, weights), hidden, exact, train)


def _backward(
    grad: Tensor,
    x: Tensor,
    neighbours: Tensor | None,
    weights: Tensor,
    saved: list[Tensor],
    backend: str | None,
    input_grad: bool,
) -> tuple[Tensor | None, Tensor]:
    module = kernels(choose(backend, x.device, x.dtype), "bilstm_mean")
    return module.bilstm_mean_bwd(*_contiguous(grad, x, neighbours, weights), _contiguous(*saved), input_grad)


def _plain_backward(grad: Tensor, x: Tensor, neighbours: Tensor | None, weights: Tensor) -> list[Tensor]:
    """Runs the forward pass again on torch's LSTM. Under `create_graph` the result can be differentiated."""
    inputs = [t if t.requires_grad else t.detach().requires_grad_() for t in (x, weights)]
    with _without_cudnn() if torch.is_grad_enabled() else contextlib.nullcontext():
        return recomputed_gradients(
            lambda x, weights: [bilstm_mean_plain(x, neighbours, weights, grad.shape[1] // 2)], inputs, [grad]
        )


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN's LSTM has no second derivative. `cudnn.flags` would fail once `fp32_precision` has been set."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _wants_exact(x: Tensor) -> bool:
    rnn: Any = torch.backends.cudnn.rnn
    return x.dtype == torch.float32 and not (x.is_cuda and rnn.fp32_precision == "tf32")


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]


def _let_dynamo_read_lstm(tracer: Any) -> None:
    """Dynamo refuses even to look at an nn.LSTM unless `allow_rnn` is set. This one is never called."""
    try:
        with torch._dynamo.config.patch(allow_rnn=True):
            tracer.get_local("lstm").python_type()
    except NotImplementedError:  # the caller's code touched it first, and Dynamo has put a stand-in in its place
        tracer.graph_break("an nn.LSTM is traced only with torch._dynamo.config.allow_rnn = True")


def _check_lstm(lstm: nn.LSTM) -> None:
    if not isinstance(lstm, nn.LSTM):
        raise TypeError(f"lstm must be a torch.nn.LSTM, got {type(lstm).__name__}")
    for name, wanted in ("num_layers", 1), ("bidirectional", True), ("proj_size", 0):
        if getattr(lstm, name) != wanted:
            raise ValueError(f"lstm must have {name}={wanted}, got {name}={getattr(lstm, name)}")
    if lstm._forward_pre_hooks and any(name.endswith(("_orig", "_g")) for name in lstm._parameters):
        raise ValueError(
            "lstm recomputes a weight in a hook (prune, weight_norm), which would not run; "
            "use torch.nn.utils.parametrize instead"
        )


def _check_packed(x: Tensor, neighbours: Tensor | None, weights: Tensor, hidden: int) -> None:
    _check_inputs(x, neighbours, x.shape[-1], x.device, (weights.dtype,))
    check_tensor("weights", weights, (2, 4 * hidden * (x.shape[-1] + hidden + 2)), x.device)


def _check_inputs(
    x: Tensor, neighbours: Tensor | None, width: int, device: torch.device, dtypes: tuple[torch.dtype, ...]
) -> None:
    check_tensor("x", x, ("rows", "slots", width) if neighbours is None else ("nodes", width), device, dtypes)
    if neighbours is not None:
        check_tensor("neighbours", neighbours, ("rows", "slots"), device, INTEGERS)


# The same two passes as registered ops, for torch.compile.


@torch.library.custom_op("hetkern::bilstm_mean", mutates_args=())
def bilstm_mean_op(
    x: Tensor, neighbours: Tensor | None, weights: Tensor, hidden: int, exact: bool, backend: str | None, train: bool
) -> list[Tensor]:
    """The output, then with `train` what the backend saves for its backward pass."""
    _check_packed(x, neighbours, weights, hidden)
    out, saved = _forward(x, neighbours, weights, hidden, exact, backend, train)
    return [out, *saved]


@bilstm_mean_op.register_fake
def _(
    x: Tensor, neighbours: Tensor | None, weights: Tensor, hidden: int, exact: bool, backend: str | None, train: bool
) -> list[Tensor]:
    module = _fused(x, neighbours, hidden, exact, backend)
    saved = module.allocate_saved(x, neighbours, weights, hidden, exact) if train and module else []
    return [x.new_empty(rows_and_slots(x, neighbours)[0], 2 * hidden), *saved]


@torch.library.custom_op("hetkern::bilstm_mean_bwd", mutates_args=())
def _bilstm_mean_bwd_op(
    grad: Tensor,
    x: Tensor,
    neighbours: Tensor | None,
    weights: Tensor,
    saved: list[Tensor],
    backend: str | None,
    input_grad: bool,
) -> list[Tensor]:
    return [d for d in _backward(grad, x, neighbours, weights, saved, backend, input_grad) if d is not None]


@_bilstm_mean_bwd_op.register_fake
def _(grad: Tensor, x: Tensor, neighbours: Tensor | None, weights: Tensor, *rest: Any) -> list[Tensor]:
    d_weights, input_grad = weights.new_empty(weights.shape), rest[-1]
    return [x.new_empty(x.shape), d_weights] if input_grad else [d_weights]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[3:6]
    ctx.save_for_backward(*inputs[:3], *output[1:])


def _registered_backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    x, neighbours, weights, *saved = ctx.saved_tensors
    if _fused(x, neighbours, *ctx.settings):
        found = _bilstm_mean_bwd_op(grads[0], x, neighbours, weights, saved, ctx.settings[-1], ctx.needs_input_grad[0])
        d_x, d_weights = found if ctx.needs_input_grad[0] else (None, *found)
    else:
        d_x, d_weights = _plain_backward(grads[0], x, neighbours, weights)
    return d_x, None, d_weights, None, None, None, None


bilstm_mean_op.register_autograd(_registered_backward, setup_context=_save)
