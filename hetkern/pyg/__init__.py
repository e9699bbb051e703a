"""Drop-in replacements for PyTorch Geometric's layers and transforms."""

import importlib.util

if importlib.util.find_spec("torch_geometric") is None:
    raise ModuleNotFoundError(
        "hetkern.pyg and hetkern.accelerate need PyG. On Python 3.14, run: pip install torch-geometric 'torch<2.16'",
        name="torch_geometric",
    )
try:
    importlib.import_module("torch_geometric")
except AttributeError as error:  # left as it is, `from hetkern import accelerate` would hide it
    raise ImportError(
        f"PyG fails to load with this torch ({error}). PyG 2.8 needs Python 3.14 and torch<2.16"
    ) from error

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
