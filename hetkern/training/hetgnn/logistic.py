"""Logistic regression, which the paper fits to embeddings for every task."""

import numpy as np
import torch
from torch import Tensor

from hetkern.training.metrics import losses

Examples = tuple[Tensor, Tensor]  # embeddings, and classes [rows] or 0 and 1 [rows, classes]
_PENALTIES = (10.0, 1.0, 0.1, 0.01)
_MOST_ROWS = 200_000


def fit_logistic(train: Examples, classes: int, val: Examples | None = None) -> tuple[Tensor, Tensor]:
    """The weight [classes, width] and bias that minimise the summed loss plus `penalty * |weight|^2 / 2`.

    The penalty is the one with the least loss on `val`, or else 1, as in scikit-learn. A very large training set
    is sampled.
    """
    from scipy.optimize import minimize

    rows = torch.randperm(len(train[0]), generator=torch.Generator().manual_seed(0))[:_MOST_ROWS]
    x, y = (part[rows] for part in train)
    mean = x.mean(0)
    x, terms = x - mean, classes if y.dim() == 2 else 1
    # L-BFGS works on whitened weights, and needs several times fewer steps for it.
    spreads, directions = torch.linalg.eigh((x.T @ x).double().cpu() / len(x))

    def fit(penalty: float) -> tuple[Tensor, Tensor]:
        whiten = (directions * (spreads.clamp(min=0) + 10 * penalty / len(x)).rsqrt()).T.to(x)

        def unpack(flat: Tensor) -> tuple[Tensor, Tensor]:
            return flat[classes:].view(classes, -1) @ whiten, flat[:classes]

        @torch.enable_grad()
        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            flat = torch.from_numpy(point).to(x).requires_grad_()
            weight, bias = unpack(flat)
            total = terms * losses(torch.addmm(bias, x, weight.T), y).double().sum()
            value = (total + penalty / 2 * weight.square().sum()) / len(x)
            return value.item(), torch.autograd.grad(value, flat)[0].double().cpu().numpy()

        start, limits = np.zeros(classes * (x.shape[1] + 1)), {"maxiter": 100, "ftol": 1e-7}
        found = minimize(objective, start, jac=True, method="L-BFGS-B", options=limits)
        weight, bias = unpack(torch.from_numpy(found.x).to(x))
        return weight, bias - weight @ mean

    if val is None or not len(val[0]):
        return fit(1.0)
    return min(map(fit, _PENALTIES), key=lambda w: float(losses(torch.addmm(w[1], val[0], w[0].T), val[1]).mean()))
