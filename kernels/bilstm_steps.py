"""The recurrence of `bilstm_mean`: one program takes ROWS rows through every step of one side.

A side is a direction. K is the hidden size and KP the power of two that holds it; the spare units have zero
weights, so they stay 0. Gates are in torch's order: input, forget, cell, output.

A tile is [rows, units] with under 64 rows, which keeps it off Hopper's warp-group products. Triton 3.6 gave wrong
results on an H200 for the transposed form, which uses them.
"""

import triton
import triton.language as tl

from hetkern.kernels.bilstm_scaled import TINY, product
from hetkern.kernels.launch import launchable


@triton.jit
def tanh(x: tl.tensor, APPROX: tl.constexpr) -> tl.tensor:
    if APPROX:  # one instruction, good to the 11 bits that float16 keeps
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def sigmoid(x: tl.tensor, APPROX: tl.constexpr) -> tl.tensor:
    return 0.5 * tanh(0.5 * x, APPROX) + 0.5 if APPROX else tl.sigmoid(x)


@triton.jit
def gate_weight(w_hh: tl.tensor, gate: tl.constexpr, K: tl.constexpr, KP: tl.constexpr) -> tl.tensor:
    """[h's unit, the gate's unit]"""
    k = tl.arange(0, KP)
    return tl.load(w_hh + (gate * K + k[None, :]) * K + k[:, None], (k[:, None] < K) & (k[None, :] < K), 0.0)


@triton.jit
def gate_weights(w_hh: tl.tensor, K: tl.constexpr, KP: tl.constexpr) -> tl.tuple:
    w_i, w_f = gate_weight(w_hh, 0, K, KP), gate_weight(w_hh, 1, K, KP)
    return w_i, w_f, gate_weight(w_hh, 2, K, KP), gate_weight(w_hh, 3, K, KP)


@triton.jit
def gates(pre: tl.tensor, present: tl.tensor, h: tl.tensor, w: tl.tuple, APPROX: tl.constexpr) -> tl.tuple:
    """(i, f, g, o). All four loads start before the first product, whose barriers no load can cross."""
    KP: tl.constexpr = h.shape[1]
    i, f = tl.load(pre, present, 0.0), tl.load(pre + KP, present, 0.0)
    g, o = tl.load(pre + 2 * KP, present, 0.0), tl.load(pre + 3 * KP, present, 0.0)
    i = sigmoid(product(h, w[0], i.to(tl.float32)), APPROX)
    f = sigmoid(product(h, w[1], f.to(tl.float32)), APPROX)
    g = tanh(product(h, w[2], g.to(tl.float32)), APPROX)
    return i, f, g, sigmoid(product(h, w[3], o.to(tl.float32)), APPROX)


@triton.jit
def row_lengths(
    neighbours: tl.tensor, row: tl.tensor, rows: tl.tensor, slots: tl.tensor, nodes: tl.tensor
) -> tl.tensor:
    """The number of neighbours in each row, or -1 unless the row is node ids followed by -1s."""
    length = tl.zeros(row.shape, tl.int32)
    if neighbours is None:
        length += tl.where(row < rows, slots, 0)
    else:
        for first in tl.range(0, slots, 16):
            slot = first + tl.arange(0, 16)[None, :]
            node = tl.load(neighbours + row[:, None] * slots + slot, (row[:, None] < rows) & (slot < slots), -1)
            known = (node >= 0) & (node < nodes)
            length = tl.where(length < 0, -1, length + tl.sum(known.to(tl.int32), 1))
            sound = (node == -1) | (known & (slot < length[:, None]))
            length = tl.where(tl.min(sound.to(tl.int32), 1) == 1, length, -1)
    return length


@triton.jit
def node_at(neighbours: tl.tensor, at: tl.tensor, present: tl.tensor) -> tl.tensor:
    return at if neighbours is None else tl.load(neighbours + at, present, 0).to(tl.int64)


@launchable(do_not_specialize=["rows", "slots", "nodes"])
def bilstm_steps_fwd_kernel(
    pre: tl.tensor,  # [nodes, 2, 4, KP]: W_ih x + b
    weights: tl.tensor,  # [2, SIDE]: W_ih, W_hh, b_ih, b_hh
    neighbours: tl.tensor,  # [rows, slots], or None where slot i holds node i
    out: tl.tensor,  # [rows, 2, K]
    states: tl.tensor,  # [rows * slots, 2, 2, KP]: the h and c that each step starts from; None in inference
    lengths: tl.tensor,  # [rows]; None in inference
    rows: tl.tensor,
    slots: tl.tensor,
    nodes: tl.tensor,
    SIDE: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    APPROX: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """out = the mean over steps of h, where c = f c + i g, h = o tanh(c) and (i, f, g, o) come from pre + W_hh h."""
    side, k = tl.program_id(1), tl.arange(0, KP)[None, :]
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    w_hh = weights + (side + 1) * SIDE - 4 * K * (K + 2)
    w = gate_weights(w_hh, K, KP)
    length = row_lengths(neighbours, row, rows, slots, nodes)
    if states is not None:
        tl.store(lengths + row, length, (row < rows) & (side == 0))
    row, length = row[:, None], length[:, None]

    h = tl.zeros([ROWS, KP], w[0].dtype)
    c, total = tl.zeros([ROWS, KP], tl.float32), tl.zeros([ROWS, KP], tl.float32)
    for step in tl.range(0, tl.max(length), num_stages=STAGES):
        present = step < length
        at = row * slots + tl.where(side == 0, step, length - 1 - step)
        gathered = pre + (node_at(neighbours, at, present) * 2 + side) * 4 * KP + k
        if states is not None:
            state = states + (at * 2 + side) * 2 * KP + k
            tl.store(state, h, present)
            tl.store(state + KP, c, present)
        i, f, g, o = gates(gathered, present, h, w, APPROX)
        c = f * c + i * g
        output = o * tanh(c, APPROX)
        total += tl.where(present, output, 0.0)
        h = output.to(h.dtype)
    mean = total * tl.where(length < 0, float("nan"), 1.0 / tl.maximum(length, 1))
    tl.store(out + (row * 2 + side) * K + k, mean, (row < rows) & (k < K))


@launchable(do_not_specialize=["rows", "slots"])
def bilstm_steps_bwd_kernel(
    pre: tl.tensor,
    weights: tl.tensor,
    neighbours: tl.tensor,
    states: tl.tensor,
    lengths: tl.tensor,
    grad: tl.tensor,  # [rows, 2, K]
    d_gates: tl.tensor,  # [rows * slots, 2, 4, KP], scaled
    scales: tl.tensor,  # [rows * slots, 2]
    rows: tl.tensor,
    slots: tl.tensor,
    SIDE: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    APPROX: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The gradient of each step's gate sums, last step first. The gates are recomputed from the saved h and c."""
    side, k = tl.program_id(1), tl.arange(0, KP)[None, :]
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    w_hh = weights + (side + 1) * SIDE - 4 * K * (K + 2)
    w = gate_weights(w_hh, K, KP)
    length = tl.load(lengths + row, row < rows, 0)
    for first in tl.range(0, slots, 16):
        slot = first + tl.arange(0, 16)[None, :]
        tl.store(scales + (row * slots + slot) * 2 + side, 0.0, (row < rows) & (slot >= length) & (slot < slots))
    share = tl.load(grad + (row * 2 + side) * K + k, (row < rows) & (k < K), 0.0).to(tl.float32)
    share *= 1.0 / tl.maximum(length, 1)

    d_h, d_c = share, tl.zeros([ROWS, KP], tl.float32)
    for back in tl.range(0, tl.max(length), num_stages=STAGES):
        present = back < length
        at = row * slots + tl.where(side == 0, length - 1 - back, back)
        gathered = pre + (node_at(neighbours, at, present) * 2 + side) * 4 * KP + k
        at = at * 2 + side
        h = tl.load(states + at * 2 * KP + k, present, 0.0)
        c = tl.load(states + at * 2 * KP + KP + k, present, 0.0)
        i, f, g, o = gates(gathered, present, h, w, APPROX)
        c = c.to(tl.float32)

        # |d_h| + |d_c| bounds every gate's gradient, but for the factor c, which is at most the row's length.
        scale = tl.maximum(tl.max(tl.abs(d_h) + tl.abs(d_c), 1, keep_dims=True), TINY)
        tl.store(scales + at, scale, present)
        shrink = 1 / scale
        d_h, d_c = d_h * shrink, d_c * shrink

        squashed = tanh(f * c + i * g, APPROX)
        d_h *= o
        d_o = (d_h * squashed * (1 - o)).to(h.dtype)
        d_c += d_h * (1 - squashed * squashed)
        d_i, d_g = (d_c * i * g * (1 - i)).to(h.dtype), (d_c * i * (1 - g * g)).to(h.dtype)
        d_c *= f
        d_f = (d_c * c * (1 - f)).to(h.dtype)

        d_sums, d_h = (d_i, d_f, d_g, d_o), tl.zeros_like(d_h)
        for gate in tl.static_range(4):
            tl.store(d_gates + (at * 4 + gate) * KP + k, d_sums[gate], present)
            # The transpose needs a copy of its own on chip. Past 64 units there is no room, so it is read each step.
            weight = w[gate] if KP <= 64 else gate_weight(w_hh, gate, K, KP)
            d_h = product(d_sums[gate], tl.trans(weight), d_h)
        d_h, d_c = share + d_h * scale, d_c * scale
