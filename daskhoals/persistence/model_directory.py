"""A model as a directory: shards of users, and a manifest that is replaced last and atomically.

The manifest is a model file without users. Its key ``users`` has their IDs, cell counts and
attributes, the list of shards, and the segment of the users that updates have changed.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from daskhoals.data import Vocabulary
from daskhoals.directory import ModelDirectory
from daskhoals.errors import InputError
from daskhoals.execution.factory import create_executor
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.kernels.csr import build_indptr, compute_divisions
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.shard_file import (
    CELL_COLUMNS,
    PAGE_USER_COUNT,
    Column,
    ShardFile,
    build_users,
    describe_shard,
    get_columns,
)
from daskhoals.model.sharded_segment import ShardedSegment, read_shard
from daskhoals.model.user_batches import detach_users
from daskhoals.model.user_store import Segment, UserStore
from daskhoals.persistence import model_format
from daskhoals.persistence.consistency import check_sharded_store
from daskhoals.persistence.feature_format import decode_feature_table, encode_feature_table

# The size limit of a shard, which bounds the memory of a task and what an erasure rewrites.
MAX_SHARD_BYTES = 2**25
# Once this fraction of the users has changed, a save moves them from the manifest to the shards.
MAX_CHANGED_USER_FRACTION = 1 / 32
SHARD_NAME_PATTERN = re.compile(r"users-[0-9a-f]{32}\.zip")


def get_directory(model: FittedModel) -> ModelDirectory | None:
    """Return the directory from which `model` reads its users, if it has one."""
    return getattr(model.user_store.first, "directory", None)


def write_directory(
    estimator: Any, model: FittedModel, directory: ModelDirectory, is_erasure: bool = False
) -> tuple[FittedModel, set[str]]:
    """Write the shards that `directory` lacks, and then the manifest of `estimator` and `model`.

    Return the model that reads those shards, and the files that the caller should now delete.
    Unless `is_erasure`, the shards of the replaced manifest stay for the processes that loaded it.
    """
    from daskhoals.persistence import zarr_store  # zarr is slow to import.

    directory.create_directory()
    stored_names = _list_stored_shards(model.user_store, directory)
    model = write_shards(model, directory)
    names = _list_stored_shards(model.user_store, directory)
    present_names = directory.list_data_files()
    obsolete_names = present_names - names if is_erasure or names != stored_names else set()
    try:
        if missing_names := names - present_names:
            raise InputError(
                f"{str(directory)!r} has changed since this model read or wrote it: the shard "
                f"{min(missing_names)!r} is missing. Load the directory again and repeat your "
                "change, and let only one process write to it at a time."
            )
        if obsolete_names and not is_erasure and directory.manifest.is_file():
            obsolete_names -= set(zarr_store.read_key(directory.manifest, "shard_names") or ())
        zarr_store.write_tree(
            directory.manifest, partial(estimator._build_tree, model), None, estimator, True
        )
    except InputError:  # After any other error, the manifest may have been replaced.
        directory.delete_files(names - stored_names)
        raise
    return model, obsolete_names


def write_shards(model: FittedModel, directory: ModelDirectory) -> FittedModel:
    """Return an equal model whose first segment is in the shard files of `directory`."""
    store = model.user_store.with_gram(model.objective)
    first = store.first
    if not first.is_sharded or store.changed_count > MAX_CHANGED_USER_FRACTION * len(first):
        store = store.merged
        first = store.first
    if isinstance(first, ShardedSegment):
        shards, executor = list(first.shards), first.executor or create_executor()
        user_counts = np.diff(first.bounds).tolist()
    else:
        shards, executor, user_counts = [first.users], LocalExecutor(), [len(first)]
    stored_names = _list_stored_shards(store, directory)
    files = {
        index: [shard]
        for index, shard in enumerate(shards)
        if isinstance(shard, ShardFile) and shard.name in stored_names
    }
    pending = [index for index in range(len(shards)) if index not in files]
    tasks = [[shards[index], user_counts[index]] for index in pending]
    files |= zip(pending, executor.gather(executor.map(_write_shard, tasks, directory)))
    written = [replace(file, directory=directory) for i in sorted(files) for file in files[i]]
    bounds = build_indptr([file.user_count for file in written])
    segment = ShardedSegment(
        written, bounds, first.new_ids, first.counts, first.empty_users, directory
    )
    store = replace(store, segments=(segment, *store.segments[1:]))
    items = replace(model.items.merge_patches(0), popularity=model.popularity)
    return replace(model, user_store=store, items=items)


def _list_stored_shards(store: UserStore, directory: ModelDirectory) -> set[str]:
    """Return the names of the unchanged shards of `store` that are in `directory`."""
    first = store.first
    if isinstance(first, ShardedSegment) and directory.is_same(first.directory):
        return {shard.name for shard in first.shards if isinstance(shard, ShardFile)}
    return set()


def _write_shard(task: list, directory: ModelDirectory) -> list[ShardFile]:
    """Write a shard as one or more files of up to about ``MAX_SHARD_BYTES``."""
    from daskhoals.persistence.array_archive import write_archive  # zarr is slow to import.

    users, files = read_shard(*task), []
    if not len(users.counts):
        return []
    sizes = np.zeros(len(users.counts), np.int64)
    for key, array in get_columns(users).items():
        sizes += array[:1].nbytes * (users.counts if key in CELL_COLUMNS else 1)
    part_count = int(sizes.sum()) // MAX_SHARD_BYTES + 1
    for bounds in pairwise(compute_divisions(sizes, part_count).tolist()):
        part, name = users.slice_range(*bounds), directory.create_name("users", "zip")
        offsets: dict[str, int] = {}
        with directory.get_file(name).open_replacement() as file:
            write_archive(file, {"format": "daskhoals shard"}, get_columns(part), offsets=offsets)
        files.append(describe_shard(directory, name, part, offsets))
    return files


def encode_manifest(model: FittedModel) -> dict[str, Any]:
    """Return the keys of the manifest that describe a result of `write_shards`."""
    store, first = model.user_store, model.user_store.first
    assert isinstance(first, ShardedSegment)
    shards: Sequence[ShardFile] = first.shards
    changes = store.merge_changes()
    users = {
        "ids": first.new_ids.labels,
        "counts": first.counts,
        "features": encode_feature_table(store.features),
        "active_count": store.active_count,
        "item_codes": store.item_codes,
        "combination_codes": store.combination_codes,
        "gram": store.gram,
        "shards": [(shard.user_count, shard.decay_factor, shard.columns) for shard in shards],
        "page_indptr": _join_arrays([shard.page_indptr for shard in shards]),
        "checksums": _join_arrays([shard.checksums for shard in shards]),
        "changes": changes
        and (get_columns(changes.users), changes.new_ids.labels, changes.keys, changes.new_keys),
    }
    return {
        "model": model_format.to_tree(detach_users(model), stores_popularity=True),
        "users": users,
        "shard_names": [shard.name for shard in shards],
    }


def decode_manifest(
    model: FittedModel, tree: dict[str, Any], directory: ModelDirectory
) -> FittedModel:
    """Give `model`, which was decoded from the key ``model`` of `tree`, the users of `tree`."""
    users, empty = tree["users"], model.user_store.first
    item_codes, combination_codes = users["item_codes"], users["combination_codes"]
    key_counts = {
        "items": len(model.items if item_codes is None else item_codes),
        "contexts": len(model.combinations if combination_codes is None else combination_codes),
    }
    shards, start = [], 0
    for index, (name, description) in enumerate(
        zip(tree["shard_names"], users["shards"], strict=True)
    ):
        user_count, decay_factor, columns = description
        if not SHARD_NAME_PATTERN.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a shard")
        stop = start + -(-user_count // PAGE_USER_COUNT)
        pages = (
            users["page_indptr"][start + index : stop + index + 1],
            users["checksums"][start:stop],
        )
        columns = {key: Column(*column) for key, column in columns.items()}
        shards.append(
            ShardFile(directory, name, user_count, columns, *pages, decay_factor, key_counts)
        )
        start = stop
    bounds = build_indptr([shard.user_count for shard in shards])
    to_vocabulary: Callable[..., Vocabulary] = partial(Vocabulary, legacy=empty.new_ids.legacy)
    ids = to_vocabulary(users["ids"])
    segments: list[Segment] = [
        ShardedSegment(shards, bounds, ids, users["counts"], empty.empty_users, directory)
    ]
    if users["changes"] is not None:
        columns, new_ids, keys, new_keys = users["changes"]
        segments.append(Segment(build_users(columns), to_vocabulary(new_ids), keys, new_keys))
    features = decode_feature_table(users["features"])
    store = UserStore(
        tuple(segments),
        users["active_count"],
        features,
        item_codes,
        combination_codes,
        users["gram"],
    )
    model = replace(model, user_store=store)
    check_sharded_store(model, key_counts)
    return model


def _join_arrays(arrays: list[np.ndarray]) -> np.ndarray | None:
    return np.concatenate(arrays) if arrays else None
