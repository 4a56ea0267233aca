"""Fits a `Forest` with LightGBM, to a sample of the values of columns."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tidemill_models.features.rows import NUMBER_TOKEN, PRESENT_TOKEN, ColumnValues
from tidemill_models.features.tables import build_table
from tidemill_models.trees.forest import FIRST_BIN, MAX_LEAVES, MISSING_BIN, Forest
from tidemill_models.types import F64, I64, Bools

MAX_INPUTS = 512
_NUMBER_PREFIX, _CATEGORY_PREFIX = "n", "c"
_MAX_CATEGORIES, _MIN_CATEGORY_ROWS = 254, 10
_TREE_ALIGNMENT = 16
_MIN_TREE_INPUTS = 6
"""Each tree draws half of the inputs, but at least this many."""
PARAMETERS = {
    "learning_rate": 0.1,
    "num_leaves": MAX_LEAVES,
    "max_depth": 6,
    "lambda_l2": 3.0,
    "min_data_in_leaf": 10,
    "max_bin": 63,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbosity": -1,
}


def tabulate_values(
    names: Sequence[str], values: ColumnValues, rows: I64, is_excluded: Callable[[str], bool]
) -> pa.RecordBatch:
    """Return the numbers and the category tokens in `rows` of `values`, as separate columns of floats."""
    tokens, numbers, columns = values.tokens[:, rows], values.numbers[:, rows][values.number_indices], {}
    for prefix, masks, cells in (
        (_NUMBER_PREFIX, tokens == NUMBER_TOKEN, numbers),
        (_CATEGORY_PREFIX, tokens > PRESENT_TOKEN, tokens),
    ):
        for source in np.flatnonzero(masks.any(axis=1)).tolist():
            if not is_excluded(name := names[values.column_indices[source]]):
                columns[prefix + name] = pa.array(cells[source].astype(np.float64), mask=~masks[source])
    return build_table(list(columns), list(columns.values()), len(rows))


def fit_forest(table: pa.Table, labels: F64, weights: F64, tree_count: int, is_binary: bool) -> Forest | None:
    """Fit to `table`, from `tabulate_values`. Return None if no split lowers the loss."""
    import lightgbm

    counts = {
        name: len(column) - column.null_count for name, column in zip(table.schema.names, table, strict=True)
    }
    ranked = sorted(filter(counts.__getitem__, counts), key=lambda name: (-counts[name], name))
    names = sorted(ranked[:MAX_INPUTS])
    if not names or len(np.unique(labels[weights > 0])) < 2:
        return None
    matrix = np.column_stack([table[name].to_numpy(zero_copy_only=False) for name in names])
    categories = {
        index: _encode_categories(matrix[:, index])
        for index, name in enumerate(names)
        if name[0] == _CATEGORY_PREFIX
    }
    # LightGBM keeps labels as float32.
    center, scale = (0.0, 1.0) if is_binary else (np.average(labels, weights=weights), labels.std())
    dataset = lightgbm.Dataset(
        matrix, (labels - center) / scale, weight=weights, categorical_feature=list(categories)
    )
    parameters = PARAMETERS | {
        "objective": "binary" if is_binary else "regression",
        "feature_pre_filter": False,
        "feature_fraction": min(max(0.5, _MIN_TREE_INPUTS / len(names)), 1.0),
    }
    booster = lightgbm.train(parameters, dataset, tree_count)
    trees = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
    forest = convert_trees(trees, [name[1:] for name in names], categories)
    if forest:
        forest.leaf_values[:] *= scale
        forest.leaf_values[0] += center
    return forest


def _encode_categories(column: F64) -> F64:
    """Replace the tokens in `column` by bins. Return the sorted tokens that have their own bin."""
    missing_mask = np.isnan(column)
    tokens, counts = np.unique(column[~missing_mask], return_counts=True)
    ranks = np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]
    cuts = np.sort(tokens[ranks[: max(np.count_nonzero(counts >= _MIN_CATEGORY_ROWS), 1)]])
    indices = np.minimum(np.searchsorted(cuts, column), len(cuts) - 1)
    column[:] = np.where(
        missing_mask, MISSING_BIN, FIRST_BIN + np.where(cuts[indices] == column, indices, len(cuts))
    )
    return cuts


def convert_trees(
    trees: Sequence[dict[str, Any]], names: Sequence[str], categories: dict[int, F64]
) -> Forest | None:
    """Convert LightGBM's dumped `trees`. `categories` has the cuts of each categorical input, by index."""
    width = -(-len(trees) // _TREE_ALIGNMENT) * _TREE_ALIGNMENT
    leaf_values, leaf_weights, splits = (
        np.zeros((width, MAX_LEAVES)),
        np.zeros((width, MAX_LEAVES)),
        defaultdict(list),
    )
    leaf_weights[:, 0] = 1
    for tree_index, root in enumerate(trees):
        for node in _iter_nodes(root):
            if "split_feature" in node:
                splits[node["split_feature"]].append((tree_index, node))
            else:
                leaf = tree_index, node.get("leaf_index", 0)
                leaf_values[leaf], leaf_weights[leaf] = (
                    node["leaf_value"],
                    max(node.get("leaf_weight", 1), 1e-30),
                )
    gains = {index: sum(node["split_gain"] for _, node in nodes) for index, nodes in splits.items()}
    inputs, all_cuts, all_masks = sorted(gains, key=lambda index: (-gains[index], index)), [], []
    for index in inputs:
        cuts = (
            categories[index]
            if index in categories
            else np.unique([node["threshold"] for _, node in splits[index]])
        )
        masks = np.full((len(cuts) + 2, width), 0xFFFF, np.uint16)
        for tree_index, node in splits[index]:
            left, right = (0xFFFF ^ _get_leaf_mask(node[side]) for side in ("left_child", "right_child"))
            masks[:, tree_index] &= np.where(_find_left_bins(node, cuts), right, left).astype(np.uint16)
        all_cuts.append(cuts)
        all_masks.append(masks)
    if not inputs:
        return None
    is_category, offsets = np.isin(inputs, list(categories)), np.cumsum([0, *map(len, all_cuts)])
    arrays = np.concatenate(all_cuts), offsets, np.concatenate(all_masks), leaf_values, leaf_weights
    return Forest(
        [names[index] for index in inputs], is_category, *arrays, np.array([gains[index] for index in inputs])
    )


def _iter_nodes(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield node
    for side in ("left_child", "right_child") if "split_feature" in node else ():
        yield from _iter_nodes(node[side])


def _get_leaf_mask(root: dict[str, Any]) -> int:
    return sum(1 << node["leaf_index"] for node in _iter_nodes(root) if "leaf_index" in node)


def _find_left_bins(node: dict[str, Any], cuts: F64) -> Bools:
    """Return which bins of the node's input go to its left child."""
    if node["decision_type"] == "==":
        is_left = np.zeros(len(cuts) + 2, np.bool_)
        is_left[list(map(int, str(node["threshold"]).split("||")))] = True
        return is_left
    # If the sample had no missing value, LightGBM treats one as zero.
    is_missing_left = node["default_left"] if node["missing_type"] == "NaN" else node["threshold"] >= 0
    return np.concatenate([[is_missing_left], cuts <= node["threshold"], [False]])
