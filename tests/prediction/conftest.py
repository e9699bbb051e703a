import functools
import shutil
from pathlib import Path

import pytest

from tests.cli.support import run_command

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


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Gives the folder of a run on the shop."""

    @functools.cache
    def train(recipe):
        model, *options = RECIPES[recipe].split()
        folder = tmp_path_factory.mktemp("run")
        run_command("train", model, SHOP / "shop.toml", "--out", folder, *options)
        return folder

    return train


@pytest.fixture
def folder(trained, recipe):
    return trained(recipe)


@pytest.fixture
def shop(tmp_path):
    """A copy of the shop's description, beside its tables."""
    return shutil.copytree(SHOP, tmp_path / "shop") / "shop.toml"
