"""Drop-in replacements for PyTorch Geometric's layers and transforms."""

import importlib.util

if importlib.util.find_spec("torch_geometric") is None:
    raise ModuleNotFoundError(
        "hetkern.pyg and hetkern.accelerate need PyTorch Geometric: pip install torch-geometric", name="torch_geometric"
    )

from hetkern.pyg.add_metapaths import AddMetaPaths
from hetkern.pyg.gat_conv import GATConv
from hetkern.pyg.han_conv import HANConv
from hetkern.pyg.hetero_data import from_hetero_data, to_hetero_data
from hetkern.pyg.metapath_index import MetaPathIndex
from hetkern.pyg.swap import accelerate

__all__ = [
    "AddMetaPaths",
    "GATConv",
    "HANConv",
    "MetaPathIndex",
    "accelerate",
    "from_hetero_data",
    "to_hetero_data",
]
