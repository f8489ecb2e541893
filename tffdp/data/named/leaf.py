"""Folders of the LEAF benchmark (Caldas et al. 2018, arXiv:1812.01097)."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from tffdp.data import files, labels
from tffdp.data.named.conversion import Batch, converted
from tffdp.data.named.downloads import check_labels
from tffdp.data.pool import CHARACTERS, MAX_CLASSES, Pool
from tffdp.data.schema import Schema
from tffdp.errors import UsageError


def leaf_shards_in(folder: Path) -> list[Path]:
    """The JSON files of `train/` and `test/`, or else of the folder itself."""
    listed = (files.visible_in(folder / part) for part in ("train", "test", ""))
    train, test, own = ([path for path in each if path.suffix == ".json"] for each in listed)
    return train + test if train else own


def read_leaf(folder: Path, *, schema: Schema | None = None) -> Pool:
    shards = leaf_shards_in(folder)
    with files.reading(folder, "a LEAF folder"):
        pool = converted(shards, _users, folder, shards)
    if schema is None and pool.features.ndim == 3:
        return dataclasses.replace(pool, classes=CHARACTERS)
    read = labels.of_arrays(pool.features, pool.labels, schema, "classification")
    return dataclasses.replace(read, is_test=pool.is_test, owners=pool.owners, ids=pool.ids)


def _users(folder: Path, shards: list[Path]) -> Iterator[Batch]:
    shapes = set()
    for shard in tqdm(shards, desc=f"Converting {folder.name}", delay=2, leave=False):
        with files.reading(shard, "a LEAF file"), np.errstate(over="ignore"):
            for user, held in json.loads(shard.read_bytes())["user_data"].items():
                if held["x"] or held["y"]:
                    x, y = _examples(f"{shard}, user {user},", held["x"], held["y"])
                    shapes.add(x.shape[1:])
                    if len(shapes) > 1:  # else one user would decide for all
                        raise ValueError(f"user {user}'s inputs differ in size or in background")
                    yield x, y, [user] * len(y), [shard.parent == folder / "test"] * len(y)
    if not shapes:
        raise UsageError(f"{folder} holds no examples.")


def _examples(source: str, inputs: list, targets: list) -> tuple[np.ndarray, np.ndarray]:
    """Vectors stay as they are. FEMNIST's become images, with ink at 1."""
    try:
        x, y = np.array(inputs, np.float32), np.array(targets, float)
    except (TypeError, ValueError):  # whole files of another task, such as text
        x = y = np.empty(0)
    if x.ndim != 2 or y.shape != (len(x),) or not np.isfinite(x).all() or (y % 1).any():
        raise UsageError(
            f"{source} needs a vector of finite numbers and a whole label for each example. LEAF's "
            "text and photographs are not read: encode them, and give them as arrays."
        )
    is_femnist = x.shape[1] == 784 and np.median(x) == 1
    check_labels(source, y, len(CHARACTERS) if is_femnist else MAX_CLASSES)
    return 1 - x.reshape(-1, 28, 28) if is_femnist else x, y
