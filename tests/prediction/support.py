from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support import DEVICES

SHOP = Path(__file__).parents[2] / "examples" / "shop"
_HETGNN = "hetgnn --dim 16 --walks 3 --epochs 2 --batch-size 30 --lr 0.01"
RECIPES = {
    "han": "han --epochs 30",
    "han, two layers": "han --epochs 5 --layers 2 --semantic-attention node --instances --metapath brand-product "
    "--metapath product-brand --metapath product-customer-product",
    "han, sampled": "han --epochs 5 --fanout 2 --inference sampled --seed 3",
    "hetgnn": _HETGNN,
    "hetgnn, held out": f"{_HETGNN} --loss labels --hold-out bought",
}
each_run = pytest.mark.parametrize("recipe", RECIPES)
each_model = pytest.mark.parametrize("recipe", ["han", "hetgnn"])
# cuDNN and the kernels multiply in TF32 on a GPU.
TOLERANCE = 1e-5 if DEVICES == ["cpu"] else 5e-3


def edit(shop, name, change):
    """Replaces one of the shop's tables with what `change` makes of it."""
    path = shop.with_name(f"{name}.csv")
    change(pd.read_csv(path, dtype=str, keep_default_na=False)).to_csv(path, index=False)


def append(shop, **lines):
    for name, rows in lines.items():
        with shop.with_name(f"{name}.csv").open("a", encoding="utf-8") as file:
            file.writelines(f"{row}\n" for row in rows)


def assert_same_embeddings(found, wanted):
    """Every node of `wanted` has the same embedding in `found`."""
    found, wanted = (table.set_index(["type", "id"]) for table in (found, wanted))
    np.testing.assert_allclose(found.loc[wanted.index], wanted, atol=TOLERANCE, rtol=0)
