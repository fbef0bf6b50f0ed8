"""The base class of the estimators: fitting, fitted attributes, updates and saving."""

import copy
import threading
import time
from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

import pandas as pd
from sklearn.base import BaseEstimator

from daskhoals.als.scratch import open_output_directory, use_scratch_directory
from daskhoals.data import Tensor
from daskhoals.data.feature_removal import remove_features
from daskhoals.data.tensor import check_tensor
from daskhoals.data.timestamps import parse_duration
from daskhoals.directory import ModelDirectory, is_directory
from daskhoals.errors import InputError
from daskhoals.estimators.fit_logging import log_fit_result, log_fit_start
from daskhoals.estimators.inference_mixin import InferenceMixin
from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.objective import Objective
from daskhoals.locks import get_lock
from daskhoals.model import batch_ids, erasure, feature_updates, updates
from daskhoals.model.construction import build_model
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.sharded_construction import build_sharded_model
from daskhoals.model.type_aliases import Ids, Table
from daskhoals.persistence import model_format
from daskhoals.persistence.file_versions import FileVersion
from daskhoals.persistence.model_directory import encode_manifest, get_directory, write_directory
from daskhoals.persistence.search_index import encode_search_index, restore_search_index
from daskhoals.ranking.exposure import limit_exposure
from daskhoals.serving import display, warm_up, xarray_views
from daskhoals.serving.summary import summarize_model
from daskhoals.signals.factors import add_decomposition_signals
from daskhoals.storage import FileTarget
from daskhoals.urls import PathOrUrl, StorageOptions
from daskhoals.validation import check_choice

if TYPE_CHECKING:
    import xarray as xr


class Fit(NamedTuple):
    """The result of ``Recommender._factorize``.

    Attributes
    ----------
    decomposition : Decomposition
        The factors, the core and the biases.
    objective : Objective
        The loss that was minimized. Fold-in, updates and explanations use the same loss.
    history : list of dict
        One record per sweep, with at least the keys ``loss`` and ``seconds``.

    Examples
    --------
    >>> import numpy as np
    >>> from daskhoals.estimators.base import Fit
    >>> from daskhoals.kernels.decomposition import Decomposition
    >>> from daskhoals.kernels.objective import Objective
    >>> factor = np.ones((3, 1), np.float32)
    >>> Fit(Decomposition(factor, factor, ()), Objective("complete"), []).history
    []
    """

    decomposition: Decomposition
    objective: Objective
    history: list[dict[str, Any]]


class Recommender(InferenceMixin, BaseEstimator):
    """Base class of all estimators, which follows the conventions of scikit-learn.

    A subclass stores its parameters in ``__init__`` and implements ``_factorize(tensor)``, which
    returns a ``Fit``. It inherits inference, updates and saving.

    Attributes
    ----------
    model_ : FittedModel
        The immutable fitted state. `factors_`, `core_` and `history_` are its labeled views.

    Examples
    --------
    >>> from daskhoals.estimators.base import Recommender
    >>> isinstance(dh.HOALS(), Recommender)
    True
    """

    keep_history: bool = True
    _sweeps: list[dict[str, Any]]
    # The files loaded or saved since the last fit. The dict is replaced, never modified.
    _file_versions: dict[str, FileVersion] = {}  # noqa: RUF012
    # Maps a key of the model file to the name of a further fitted attribute.
    _saved_attributes: ClassVar[dict[str, str]] = {}

    def _factorize(self, tensor: Tensor) -> Fit:
        """Decompose `tensor`. Every subclass implements this method."""
        raise NotImplementedError(
            f"{type(self).__name__} has no _factorize method, so it cannot be fitted. A loaded "
            "model lacks the code of your subclass: create an instance of that class and fit it."
        )

    def _extend_model(self, model: FittedModel, tensor: Tensor) -> FittedModel:
        """Add to a newly fitted `model` whatever else the estimator learns from `tensor`."""
        return model

    def _learn_attributes(self, model: FittedModel) -> FittedModel:
        """Learn from the attribute tables that an update has given `model`."""
        return model

    @property
    def _write_lock(self) -> threading.RLock:
        """The lock that serializes ``fit``, ``update`` and ``forget``, so no change is lost."""
        return get_lock(id(self))

    def fit(
        self,
        tensor: Tensor,
        y: None = None,
        *,
        output_directory: PathOrUrl | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Fit the model to a tensor of interactions.

        The fit runs on the active ``distributed.Client``, or on local threads if there is none. If
        it fails, the estimator is unchanged.

        Parameters
        ----------
        tensor : Tensor
            Training data, from a reader such as ``from_dataframe`` or ``read_parquet``.
        y : None
            Ignored. It exists for compatibility with scikit-learn.
        output_directory : str or path-like, optional
            A path or an fsspec URL that the client and all workers can write. The workers store
            the users' rows and histories there instead of sending them to the client, and the
            model reads them on demand. It replaces the directory's previous model atomically, and
            ``load`` opens it.
        storage_options : dict, optional
            Options of the file system of `output_directory`, such as credentials.

        Returns
        -------
        Recommender
            The fitted estimator itself.

        Raises
        ------
        InputError
            If `tensor` is not a ``Tensor`` or has no training data, a parameter is invalid, the fit
            would exceed the available memory, or a worker cannot access `output_directory`.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> dh.MostPopular().fit(tensor)
        MostPopular()
        """
        check_tensor(tensor)
        tensor.require_training_data()
        check_choice("keep_history", self.keep_history, [True, False])
        with (
            self._write_lock,
            open_output_directory(output_directory, storage_options) as directory,
        ):
            start_time = time.perf_counter()
            log_fit_start(type(self).__name__, tensor)
            model, sweeps = self._fit_model(tensor, directory)
            self._set_fitted_state({"model_": model, "_sweeps": sweeps}, directory)
        log_fit_result(type(self).__name__, model, sweeps, time.perf_counter() - start_time)
        return self

    def _fit_model(
        self, tensor: Tensor, directory: ModelDirectory | None, is_extended: bool = True
    ) -> tuple[FittedModel, list[dict[str, Any]]]:
        """Return the model and its sweeps. With a `directory`, its users are on the workers.

        Unless `is_extended`, the model scores by its decomposition alone.
        """
        half_life = getattr(self, "half_life", None)
        if half_life is not None:
            tensor, half_life = tensor.decayed(half_life), parse_duration("half_life", half_life)
        events = remove_features(tensor)
        # The `_factorize` of a user's subclass may expect the user factor as an array.
        is_built_in = type(self)._factorize.__module__.startswith("daskhoals.")
        with use_scratch_directory(directory if is_built_in else None):
            decomposition, objective, sweeps = self._factorize(events)
        arguments = events, decomposition, objective, self.keep_history, half_life
        if directory is None:
            model = feature_updates.attach_feature_tables(build_model(*arguments), tensor)
        else:
            model = build_sharded_model(tensor, *arguments)
        model = add_decomposition_signals(model)
        return limit_exposure(self._extend_model(model, tensor)) if is_extended else model, sweeps

    def _set_fitted_state(self, state: dict[str, Any], directory: ModelDirectory | None) -> None:
        """Set the attributes of a new fit, once the model has been written to any `directory`."""
        state = state | {"_file_versions": {}}
        if directory is not None:
            fitted = copy.copy(self)
            fitted.__dict__.update(state)
            fitted._commit_model(state["model_"], directory)
            state |= {"model_": fitted.model_, "_file_versions": fitted._file_versions}
        self.__dict__.update(state)  # One call, which is atomic for a concurrent save.

    def _commit_model(
        self, model: FittedModel, directory: ModelDirectory, is_erasure: bool = False
    ) -> None:
        """Write `model` to `directory`, and make it the estimator's model."""
        model, obsolete_names = write_directory(self, model, directory, is_erasure)
        warm_up.keep_warm(model, self.model_)
        self.model_ = model
        directory.delete_files(obsolete_names)

    @property
    def factors_(self) -> dict[str, "xr.DataArray"]:
        """For each mode, a read-only label x component ``xarray.DataArray``."""
        return xarray_views.label_factors(self._model)

    @property
    def core_(self) -> "xr.DataArray":
        """The core tensor as an ``xarray.DataArray``. It is superdiagonal for CP."""
        return xarray_views.label_core(self._model)

    @property
    def history_(self) -> pd.DataFrame:
        """A DataFrame with the loss and the duration of each sweep, indexed from 1."""
        _ = self._model
        frame = pd.DataFrame(self._sweeps or {"loss": [], "seconds": []})
        return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))

    def update(
        self,
        events: Table | Tensor | None = None,
        item_features: Table | None = None,
        user_features: Table | None = None,
        batch_id: Hashable | None = None,
    ) -> Self:
        """Add events and attributes to the model, and solve the affected factor rows again.

        If the update fails, the model is unchanged, so the call can be retried.

        Parameters
        ----------
        events : DataFrame or Tensor, optional
            Events with the columns of the training data. They may include new users, items and
            context levels.
        item_features, user_features : DataFrame, optional
            Attributes, as in ``Tensor.with_features``. They may include new IDs. Only the rows and
            columns of the table change, so a table of IDs and stock keeps the other attributes.
        batch_id : str, int, UUID or tuple, optional
            Identifies the batch, such as a partition and an offset. If one of the latest 100,000
            batches since ``fit`` had this ID, the call changes nothing. ``save`` stores the IDs.

        Returns
        -------
        Recommender
            The updated estimator itself.

        Raises
        ------
        InputError
            If the estimator is not fitted, a table is missing or invalid, `batch_id` is invalid,
            `events` is passed to a model with ``keep_history=False``, or its values make the
            factors overflow.

        Examples
        --------
        >>> import pandas as pd
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> model = dh.HOALS(rank=4, n_iter=2).fit(tensor)
        >>> events = pd.DataFrame({"user": [1000], "item": [16], "action": ["buy"]})
        >>> model.update(events).recommend(1000, n=1)["cold"].tolist()
        [False]
        """
        digest = None if batch_id is None else batch_ids.compute_digest(batch_id)
        with self._write_lock, limit_blas_threads():
            model = previous = self._model
            if events is None and item_features is None and user_features is None:
                raise InputError(
                    "update needs a table. Pass events, item_features or user_features."
                )
            if digest is not None and batch_ids.is_applied(model, digest):
                return self
            if user_features is not None:
                model = feature_updates.assign_user_features(model, user_features)
            if item_features is not None:
                model = feature_updates.assign_item_features(model, item_features)
            if not (events is None or (isinstance(events, pd.DataFrame) and events.empty)):
                model = updates.add_events(model, events)
            if item_features is not None or user_features is not None:
                model = limit_exposure(self._learn_attributes(model))
            if model is previous:
                return self
            model = replace(model, update_count=model.update_count + 1)
            if digest is not None:
                model = batch_ids.record_batch(model, digest)
            warm_up.keep_warm(model, previous)
            self.model_ = model
        return self

    def forget(self, users: Ids) -> Self:
        """Remove the IDs, factor rows, attributes and history of users from the model.

        Files saved earlier still contain the users, so call `save` again afterward. A model that
        reads its users from a directory is saved there by this call, which rewrites their shards.

        Parameters
        ----------
        users : scalar or array-like
            User IDs to remove. Unknown IDs are ignored, with a warning if all are unknown.

        Returns
        -------
        Recommender
            The updated estimator itself.

        Raises
        ------
        InputError
            If the estimator is not fitted, `users` is not an ID or a flat collection of IDs, or
            another writer has changed the directory of the model.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> model = dh.HOALS(rank=4, n_iter=2).fit(tensor)
        >>> model.forget(0).recommend(0, n=1)["cold"].tolist()
        [True]
        """
        with self._write_lock:
            model = erasure.remove_users(self._model, users)
            if directory := get_directory(self._model):
                self._commit_model(model, directory, is_erasure=True)
            else:
                warm_up.keep_warm(model, self._model)
                self.model_ = model
        return self

    def save(self, path: FileTarget, storage_options: StorageOptions = None) -> None:
        """Write the fitted estimator to one file or to a directory, which ``load`` reads.

        The file is replaced atomically, so an interrupted save leaves the previous file intact.

        Parameters
        ----------
        path : str, path-like or binary file
            A local path whose directory exists, an fsspec URL such as ``"s3://bucket/model.zip"``,
            or a file that is open for writing. The directory of a model, or a path that ends with a
            slash, receives the layout of ``fit(output_directory=...)``.
        storage_options : dict, optional
            Options of the URL's file system, such as credentials.

        Raises
        ------
        InputError
            If the estimator is not fitted, `path` is invalid, a parameter has a type that the
            file format does not support, or another writer has changed the file since this
            estimator loaded it.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> dh.MostPopular().fit(tensor).save("model.zip")
        >>> dh.load("model.zip")
        MostPopular()
        """
        from daskhoals.persistence import zarr_store  # zarr is slow to import.

        if not is_directory(path, storage_options):
            zarr_store.write_tree(path, self._build_tree, storage_options, self)
            return
        directory = ModelDirectory(cast(PathOrUrl, path), storage_options)
        with self._write_lock:
            if directory.is_same(get_directory(self._model)):
                self._commit_model(self._model, directory)
            else:
                directory.delete_files(write_directory(self, self._model, directory)[1])

    def _build_tree(self, sharded_model: FittedModel | None = None) -> dict[str, Any]:
        """Return the content of the model file or, given a `sharded_model`, of its manifest."""
        _ = self._model
        fitted = vars(self).copy()  # A consistent snapshot that does not wait for a running fit.
        model = sharded_model or fitted["model_"].compacted
        if not sharded_model and model.user_store.first.is_sharded:
            # A store caches the users that it loads, and this copy is freed after the save.
            model = replace(model, user_store=replace(model.user_store))
        return {
            "estimator": self,
            **(encode_manifest(model) if sharded_model else {"model": model_format.to_tree(model)}),
            "search_index": encode_search_index(model),
            "sweeps": fitted["_sweeps"],
            "more": {key: fitted[attribute] for key, attribute in self._saved_attributes.items()},
        }

    def _restore_state(self, tree: dict[str, Any]) -> Self:
        """Set the fitted attributes from the result of ``_build_tree``."""
        self.model_, self._sweeps = model_format.from_tree(tree["model"]), tree["sweeps"]
        restore_search_index(self.model_, tree.get("search_index"))
        for key, attribute in self._saved_attributes.items():
            setattr(self, attribute, tree["more"][key])
        return self

    def _repr_html_(self) -> str:
        return display.render_html(
            repr(self), getattr(self, "model_", None), vars(self).get("_sweeps", [])
        )

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def summary(self) -> dict[str, Any]:
        """Describe the fitted model, for monitoring.

        Returns
        -------
        dict
            ``latest_event_time`` (a UTC ``pandas.Timestamp``, or None without times),
            ``user_count``, ``item_count``, ``cell_count``, ``update_count`` (since the fit), and
            ``signal_weights``, which has the weights by request, signal and feature.

        Raises
        ------
        InputError
            If the estimator is not fitted.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> dh.MostPopular().fit(tensor).summary()["user_count"]
        60
        """
        return summarize_model(self._model)

    def get_features(self) -> dict[str, Any]:
        """Return the model's current attributes, including those from `update`, for a refit.

        Returns
        -------
        dict
            The arguments of ``Tensor.with_features``. ``items`` and ``users`` are Arrow tables with
            an ID column, or None.

        Raises
        ------
        InputError
            If the estimator is not fitted.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> model = dh.MostPopular().fit(tensor.with_features(items=dh.shop_catalog(30)))
        >>> tensor.with_features(**model.get_features()).shape
        (60, 30, 3)
        """
        model = self._model
        sides = [(model.user_features, model.user_ids), (model.item_features, model.item_ids)]
        arguments: dict[str, Any] = {"users": None, "items": None, "text": [], "tags": {}}
        for name, mode, (features, ids) in zip(("users", "items"), model.dims, sides):
            if features and features.table.num_columns:
                table = features.table.add_column(0, mode, [ids.labels.to_numpy()])
                arguments[name] = table.filter(features.has_row)
                arguments["text"] += features.text
                for column in features.table.column_names:
                    if separator := features.get_attribute(column).separator:
                        arguments["tags"][column] = separator
        return arguments
