"""``dh.load``: from a model file's class name to the estimator."""

import pkgutil
from functools import partial
from typing import Any, cast

from daskhoals.directory import ModelDirectory, is_directory
from daskhoals.errors import InputError
from daskhoals.persistence import zarr_store
from daskhoals.persistence.migrations import migrate_tree
from daskhoals.persistence.model_directory import decode_manifest
from daskhoals.storage import FileTarget
from daskhoals.urls import PathOrUrl, StorageOptions
from daskhoals.validation import check_choice

# The only classes that a model file can name, and where each is imported from on demand.
ESTIMATOR_CLASSES = {
    "AutoRecommender": "daskhoals:AutoRecommender",
    "CPD": "daskhoals:CPD",
    "HOALS": "daskhoals:HOALS",
    "HOSVD": "daskhoals:HOSVD",
    "ItemKNN": "daskhoals:ItemKNN",
    "MostPopular": "daskhoals:MostPopular",
    "SliceALS": "daskhoals:SliceALS",
    "SliceSVD": "daskhoals:SliceSVD",
    "UserHistory": "daskhoals:UserHistory",
    # Represents a user-defined direct subclass, whose code is not saved.
    "Recommender": "daskhoals.estimators.base:Recommender",
}


def load(path: FileTarget, mmap: bool = False, storage_options: StorageOptions = None) -> Any:
    """Load an estimator from a file that ``save`` wrote, or from the directory of a model.

    The file contains no pickle, so no code from it is run. The checksum of every array is verified.

    Parameters
    ----------
    path : str, path-like or binary file
        A local path, an fsspec URL such as ``"s3://bucket/model.zip"``, or a file that is open
        for reading. From the ``output_directory`` of a fit, only the manifest is loaded, and each
        call reads the users that it needs.
    mmap : bool, default False
        Map the arrays into memory instead of copying them. Processes that map the same local file
        share one copy of the factors, the history and the search index. The model stays valid
        when the file is replaced and, on Linux, when it is overwritten in place.
    storage_options : dict, optional
        Options of the URL's file system, such as credentials.

    Returns
    -------
    Recommender
        The fitted estimator. A user-defined subclass is loaded as the daskhoals class it extends.

    Raises
    ------
    InputError
        If the file does not exist, is damaged, is not a model file, or has a newer format version.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
    >>> dh.MostPopular().fit(tensor).save("model.zip")
    >>> dh.load("model.zip").recommend(0, n=2)["rank"].tolist()
    [1, 2]
    """
    check_choice("mmap", mmap, [True, False])
    directory = None
    if is_directory(path, storage_options):
        directory = ModelDirectory(cast(PathOrUrl, path), storage_options)
    source = directory.manifest if directory else path
    restore = partial(_restore_estimator, directory)
    return zarr_store.read_tree(source, restore, _construct_estimator, mmap, storage_options)


def _restore_estimator(
    directory: ModelDirectory | None, tree: dict[str, Any], format_version: int
) -> Any:
    migrate_tree(tree, format_version)
    estimator = tree["estimator"]._restore_state(tree)
    if "users" in tree:
        if directory is None:
            raise InputError("The file is the manifest of a model. Pass its directory to load.")
        estimator.model_ = decode_manifest(estimator.model_, tree, directory)
    return estimator


def _construct_estimator(name: str, parameters: dict[str, Any]) -> Any:
    if name not in ESTIMATOR_CLASSES:
        raise InputError(
            f"The file holds a {name!r:.100}, which is no estimator class of this version. "
            "Load it with the version that saved it."
        )
    return pkgutil.resolve_name(ESTIMATOR_CLASSES[name])(**parameters)
