import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetkern.ops.classifier_loss import classifier_loss
from tests.ops.dense_cases import BACKENDS, assert_matches, each_backend, leaves
from tests.support import device_of, threads, usable


def check(backend, labels, width, classes, mean=True, scale=1.0, dtype=torch.float32, order=1):
    rows = labels >= 0 if labels.dim() == 1 else labels[:, 0] >= 0

    def op(*tensors):
        return [classifier_loss(*tensors, labels.to(device_of(backend)), mean, backend)]

    def reference(z, weight, bias):
        logits, own = z[rows] @ weight.T + bias, labels[rows]
        if labels.dim() == 1:
            losses = logits.logsumexp(1) - logits.gather(1, own[:, None])[:, 0]
        else:
            losses = (logits.exp().log1p() - own * logits).mean(1)
        return [losses.sum() / (max(len(losses), 1) if mean else 1)]

    tensors = [scale * torch.randn(len(labels), width), torch.randn(classes, width) / width**0.5, torch.randn(classes)]
    assert_matches(op, reference, tensors, backend, dtype, order)


@each_backend
@pytest.mark.parametrize(
    ("nodes", "width", "classes", "mean"), [(300, 64, 3, True), (70, 33, 149, False), (20, 256, 20, True)]
)
def test_matches_float64(backend, nodes, width, classes, mean):
    check(backend, torch.randint(-classes, classes, (nodes,)).clamp(min=-1), width, classes, mean)


@each_backend
def test_several_labels_for_each_node(backend):
    labels = torch.randint(2, (30, 5))
    labels[::3] = -1
    check(backend, labels, 8, 5)


@each_backend
@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"order": 2}, {"scale": 1e4}], ids=str)
def test_half_precision_second_derivatives_and_huge_logits(backend, options):
    check(backend, torch.randint(-1, 4, (30,)), 8, 4, **options)


@settings(max_examples=12)
@given(st.lists(st.integers(-1, 3), max_size=6), st.booleans(), st.sampled_from(BACKENDS))
def test_any_labels_or_none(labels, mean, backend):
    check(backend, torch.tensor(labels, dtype=torch.int64), 8, 4, mean)


@pytest.mark.parametrize("backend", usable("cpu", *["triton"] * torch.cuda.is_available()))
def test_many_nodes(backend):
    with threads(2):
        check(backend, torch.randint(-1, 349, (20_000 if backend == "cpu" else 50_000,)), 64, 349, mean=False)


@pytest.mark.parametrize("backend", usable("cpu", "torch"))
@given(nodes=st.integers(1, 100), width=st.integers(1, 70), classes=st.integers(1, 40))
def test_any_shape_with_strided_labels(backend, nodes, width, classes):
    check(backend, torch.randint(-1, classes, (nodes, 2))[:, 0], width, classes)


@pytest.mark.parametrize("backend", usable("triton", "cpu"))
def test_a_nan_in_an_unlabelled_node_reaches_nothing(backend):
    z = torch.randn(5, 8).index_fill_(0, torch.tensor([1, 4]), torch.nan)
    tensors = leaves([z, torch.randn(3, 8), torch.randn(3)], backend)
    loss = classifier_loss(*tensors, torch.tensor([0, -1, 2, 1, -1], device=device_of(backend)), backend=backend)
    assert all(x.isfinite().all() for x in (loss, *torch.autograd.grad(loss, tensors)))


@each_backend
def test_a_class_out_of_range_is_an_error_or_nan(backend):
    tensors = leaves([torch.randn(2, 8), torch.randn(3, 8), torch.randn(3)], backend)
    labels = torch.tensor([0, 3], device=device_of(backend))
    if backend != "triton" and not labels.is_cuda:
        with pytest.raises(IndexError, match="got 3 for 3 classes"):
            classifier_loss(*tensors, labels, backend=backend)
    else:
        assert classifier_loss(*tensors, labels, backend=backend).isnan()
    with pytest.raises(ValueError, match=r"labels must have shape \[2\]"):
        classifier_loss(*tensors, labels[:1], backend=backend)


@pytest.mark.parametrize("row", [[1, -1], [-1, 1], [0, 2]])
def test_a_row_of_other_values_than_0_and_1_is_refused(row):
    with pytest.raises(ValueError, match="all from 0 to 1 or all -1"):
        classifier_loss(torch.ones(2, 3), torch.ones(2, 3), torch.ones(2), torch.tensor([[0, 1], row]))
