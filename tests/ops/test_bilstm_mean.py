import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import hetkern
from hetkern.ops.bilstm_mean import bilstm_mean_op
from hetkern.ops.lstm_weights import pack_weights
from hetkern.ops.neighbour_table import checked_neighbours_op
from tests.ops.bilstm_cases import (
    TOLERANCE,
    assert_matches_reference,
    in_float64,
    make_case,
    make_lstm,
    on,
    ragged_table,
    reference,
    results,
)
from tests.support import assert_near, device_of, needs_gpu, usable

pytestmark = pytest.mark.usefixtures("without_tf32")
backends = pytest.mark.parametrize("backend", usable("triton", "cpu", "torch"))
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@backends
@dtypes
def test_ragged_rows_match_the_reference(backend, dtype):
    got = assert_matches_reference(on(backend), *make_case(device_of(backend), dtype))
    assert all(value.dtype == dtype for value in got.values())


@backends
@pytest.mark.parametrize(
    "sizes",
    [
        {"width": 128, "hidden": 64, "slots": 3},
        {"width": 1, "hidden": 1},
        {"width": 70, "hidden": 19, "slots": 2},
        {"hidden": 130, "rows": 3},
        {"slots": 18, "rows": 3},
        {"nodes": 500},
        {"nodes": 2, "rows": 200, "slots": 3},
        {"bias": False},
    ],
    ids=["paper", "one unit", "odd", "wide", "long", "mostly unused", "hubs", "no bias"],
)
def test_awkward_sizes(backend, sizes):
    assert_matches_reference(on(backend), *make_case(device_of(backend), **sizes))


@backends
@pytest.mark.parametrize(("slots", "input_grad"), [(1, True), (3, True), (3, False)])
def test_rows_with_their_own_items(backend, slots, input_grad):
    lstm, _, _ = make_case(device_of(backend))
    x = torch.randn(30, slots, 12, device=device_of(backend), requires_grad=input_grad)
    assert_matches_reference(on(backend), lstm, x, None)


@pytest.mark.parametrize("backend", usable("cpu", "torch"))
@settings(max_examples=20)
@given(
    rows=st.integers(1, 120),
    slots=st.integers(1, 7),
    nodes=st.integers(1, 300),
    width=st.integers(1, 90),
    hidden=st.integers(1, 70),
)
def test_any_size(backend, **sizes):
    torch.manual_seed(0)
    # With one unit a gradient is a single number, whose terms may cancel.
    assert_matches_reference(on(backend), *make_case(device_of(backend), **sizes), tolerance=3e-4)


@backends
def test_inference_gives_the_training_output(backend):
    case = make_case(device_of(backend))
    with torch.inference_mode():
        out = on(backend)(*case)
    assert_near(out, on(backend)(*case), 1e-6)


@backends
def test_strided_inputs_and_int32_ids(backend):
    lstm, x, table = make_case(device_of(backend))
    assert_matches_reference(on(backend), lstm, x.T.contiguous().T, table.int().T.contiguous().T)


@backends
@pytest.mark.parametrize(("nodes", "rows", "slots"), [(5, 0, 3), (5, 4, 0), (0, 4, 3), (5, 4, 3)])
def test_nothing_to_average_gives_zeros(backend, nodes, rows, slots):
    device = device_of(backend)
    x, table = torch.randn(nodes, 12, device=device, requires_grad=True), torch.full((rows, slots), -1, device=device)
    got = results(on(backend), make_lstm(12, 8, device), x, table, torch.ones(rows, 16))
    assert got["out"].shape == (rows, 16)
    assert not any(value.any() for value in got.values())


@backends
@pytest.mark.parametrize("nodes", [7, 100])
def test_a_nan_in_an_unused_node_reaches_nothing(backend, nodes):
    lstm, x, table = make_case(device_of(backend), nodes=nodes)
    with torch.no_grad():
        x[0] = x[-1] = torch.nan
    assert_matches_reference(on(backend), lstm, x, torch.where(table < 0, -1, table.clamp(1, nodes - 2)))


@backends
def test_a_nan_reaches_only_the_rows_that_gather_it(backend):
    lstm, x, table = make_case(device_of(backend))
    out = on(backend)(lstm, x.detach().index_fill(0, table[0, :1], torch.nan), table)
    assert torch.equal(out.isnan().any(1), (table == table[0, 0]).any(1))


@backends
def test_an_infinite_feature_only_saturates_the_gates(backend):
    lstm, x, table = make_case(device_of(backend), hidden=5)
    with torch.no_grad():
        x[table[0, 0], 0] = torch.inf
    assert_near(on(backend)(lstm, x, table), reference(*in_float64(lstm, x, table)), 2e-5)


@backends
def test_saturated_gates_stay_finite(backend):
    lstm, x, table = make_case(device_of(backend))
    assert_near(on(backend)(lstm, x * 1e6, table), reference(*in_float64(lstm, x * 1e6, table)), 1e-3)


@pytest.mark.parametrize("backend", usable("triton"))
@pytest.mark.parametrize("grad_scale", [1e-25, 1e25])
def test_gradients_beyond_the_range_of_float16(backend, grad_scale):
    assert_matches_reference(on(backend), *make_case(device_of(backend), torch.bfloat16), grad_scale=grad_scale)


@backends
@pytest.mark.parametrize("nodes", [7, 100])
@pytest.mark.parametrize(
    ("row", "error"),
    [
        ([0, 100, 1, 1], IndexError),
        ([0, 2**32, 1, 1], IndexError),
        ([0, 1, 2, -2], IndexError),
        ([0, -1, 1, -1], ValueError),
    ],
)
def test_a_bad_row_is_refused_or_unchecked_gives_nan(backend, nodes, row, error):
    lstm, x, table = make_case(device_of(backend), nodes=nodes)
    table[2] = torch.tensor(row)
    with pytest.raises(error, match=r"out of range|in row 2"):
        on(backend)(lstm, x, table)
    got = results(on(backend, check=False), lstm, x, table, torch.ones(9, 16))
    assert got["out"].isnan().all(1).tolist() == [n == 2 for n in range(9)]
    assert got["x"].isfinite().all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lstm": nn.GRU(12, 8)}, TypeError, "must be a torch.nn.LSTM"),
        ({"lstm": nn.LSTM(12, 8)}, ValueError, "bidirectional=True"),
        ({"lstm": make_lstm(12, 8, num_layers=2)}, ValueError, "num_layers=1"),
        ({"lstm": make_lstm(12, 8, proj_size=4)}, ValueError, "proj_size=0"),
        ({"lstm": prune.identity(make_lstm(12, 8), "weight_hh_l0")}, ValueError, "in a hook"),
        ({"x": torch.zeros(7, 11)}, ValueError, r"x must have shape \[nodes, 12\]"),
        ({"x": torch.zeros(7, 12).half()}, TypeError, "x must have dtype torch.float32"),
        ({"neighbours": None}, ValueError, r"x must have shape \[rows, slots, 12\]"),
        ({"neighbours": torch.zeros(3, 2)}, TypeError, "neighbours must have dtype"),
        ({"neighbours": torch.zeros(3).long()}, ValueError, "neighbours must have shape"),
        ({"backend": "fast"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        hetkern.bilstm_mean(**dict(zip(("lstm", "x", "neighbours"), make_case("cpu"), strict=True)) | change)


@backends
def test_autocast(backend):
    op = torch.autocast(device_of(backend), torch.bfloat16)(on(backend))
    got = assert_matches_reference(op, *make_case(device_of(backend)), TOLERANCE[torch.bfloat16])
    assert (got["out"].dtype, got["x"].dtype) == (torch.bfloat16, torch.float32)


def test_float64():
    assert_matches_reference(on(None), *make_case(device_of("torch"), torch.float64))


@backends
def test_second_derivatives(backend, monkeypatch):
    def penalty_gradients(op, lstm, x, table):
        (d_x,) = torch.autograd.grad(op(lstm, x, table).square().sum(), x, create_graph=True)
        return torch.autograd.grad(d_x.square().sum(), [x, lstm.weight_hh_l0])

    case = make_case(device_of(backend))
    monkeypatch.setattr(torch.backends.cudnn, "enabled", backend != "torch")
    got = penalty_gradients(on(backend), *case)
    for ours, want in zip(got, penalty_gradients(reference, *in_float64(*case)), strict=True):
        assert_near(ours, want, 1e-4)


def test_second_derivatives_under_the_newer_tf32_switch():
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # makes torch refuse to read allow_tf32
    lstm, x, table = make_case("cpu")
    assert torch.autograd.grad(on(None)(lstm, x, table).sum(), x, create_graph=True)[0].requires_grad


@backends
def test_the_function_alone(backend):
    def op(lstm, x, table):
        return hetkern.ops.BiLstmMean.apply(x, table, backend, *lstm.parameters())

    assert_matches_reference(op, *make_case(device_of(backend)))


@backends
@pytest.mark.parametrize("nodes", [7, 100])
def test_compiles_as_one_graph(backend, nodes):
    torch.compiler.reset()
    op = functools.partial(torch.compile(hetkern.bilstm_mean, backend="aot_eager", fullgraph=True), backend=backend)
    lstm, x, table = make_case(device_of(backend), nodes=nodes, slots=2, bias=nodes == 7)
    assert_matches_reference(op, lstm, x, table)
    assert_matches_reference(op, lstm, x, table[:5])
    with pytest.raises(IndexError, match="out of range"):
        op(lstm, x, table + nodes)


@pytest.mark.parametrize("allow_rnn", [False, True])
def test_compiles_inside_other_code(allow_rnn):
    def op(lstm, x, table):
        return hetkern.bilstm_mean(lstm, x + 0, table) + 0

    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=allow_rnn):
        compiled = torch.compile(op, backend="aot_eager", fullgraph=allow_rnn)
        assert_matches_reference(compiled, *make_case(device_of("torch")))


@pytest.mark.parametrize("backend", usable("triton", "cpu"))
def test_opcheck(backend):
    lstm, x, table = make_case(device_of(backend), slots=2)
    weights = pack_weights(list(lstm.parameters()), x.dtype).detach().requires_grad_()
    torch.library.opcheck(bilstm_mean_op, (x, table.clamp(min=0), weights, 8, True, backend, True))
    torch.library.opcheck(checked_neighbours_op, (table, len(x)))


@pytest.mark.parametrize("backend", usable("cpu") + (usable("triton") if torch.cuda.is_available() else []))
@pytest.mark.parametrize("nodes", [3, 900, 40_000])
def test_bits_repeat_and_agree_with_torch_on_many_rows(backend, nodes):
    case, grad = make_case(device_of(backend), rows=2000, nodes=nodes), torch.randn(2000, 16)
    first, second, plain = (results(on(name), *case, grad) for name in (backend, backend, "torch"))
    for name in first:
        assert torch.equal(first[name], second[name]), name
        assert_near(first[name], plain[name], 1e-4, name=name)


@backends
@pytest.mark.parametrize("hidden", [64, 100])
def test_half_precision_at_the_widths_of_the_largest_tiles(backend, hidden):
    assert_matches_reference(
        on(backend), *make_case(device_of(backend), torch.bfloat16, width=128, hidden=hidden, slots=2)
    )


@needs_gpu
@pytest.mark.parametrize(("width", "hidden"), [(128, 64), (50, 25), (256, 128)])
def test_float32_follows_the_tf32_switch(width, hidden):
    case = make_case("cuda", rows=70, slots=10, nodes=40, width=width, hidden=hidden)
    exact = assert_matches_reference(on(None), *case)
    torch.backends.cudnn.allow_tf32 = True
    assert not torch.equal(assert_matches_reference(on(None), *case, 2e-3)["out"], exact["out"])


@needs_gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("nodes", [7, 100])
def test_a_cuda_graph_replays_with_a_new_table(backend, nodes):
    lstm, x, table = make_case("cuda", nodes=nodes)
    grad, graph, stream = torch.randn(9, 16, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results(on(backend), lstm, x, table, grad)
    with torch.cuda.graph(graph, stream=stream):
        got = results(on(backend), lstm, x, table, grad)
    table.copy_(ragged_table(9, 4, nodes).flip(0))
    graph.replay()
    for name, want in results(reference, *in_float64(lstm, x, table), grad).items():
        assert_near(got[name], want, 2e-5, name=name)
