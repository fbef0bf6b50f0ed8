"""The estimator that chooses, tunes and blends by itself."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from html import escape
from typing import Any, ClassVar, Self

import pandas as pd

from daskhoals.als.scratch import open_output_directory
from daskhoals.automl.folds import Split, ValidationTask, check_horizon, check_task, read_splits
from daskhoals.automl.leaderboard import build_leaderboard, tabulate_blend, tabulate_trials
from daskhoals.automl.search import SearchTask, run_search
from daskhoals.data import Tensor
from daskhoals.data.timestamps import Duration
from daskhoals.estimators.base import Recommender
from daskhoals.execution.deadline import set_deadline
from daskhoals.execution.progress import create_progress_bar
from daskhoals.meta.candidates import resolve_task
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.type_aliases import ContextSpec, ExcludeSpec
from daskhoals.ranking.attributes import learn_attributes
from daskhoals.urls import PathOrUrl, StorageOptions
from daskhoals.validation import check_choice, check_integer, check_positive

# The fraction of time_budget that is reserved for steps that cannot be interrupted.
BUDGET_MARGIN = 0.05


def _with_task_defaults(method: Callable[..., Any]) -> Any:
    """Wrap `method` so that the fitted `target` and `exclude` are its defaults."""
    signature = inspect.signature(method)

    @wraps(method)
    def call_with_defaults(self: AutoRecommender, *args: Any, **options: Any) -> Any:
        arguments, _ = signature.bind(self, *args, **options).arguments, self._model
        context = arguments.get("context")
        if context is None or (isinstance(context, Mapping) and context):
            arguments["context"] = {**(self._task["target"] or {}), **(context or {})}
        if "exclude" in signature.parameters:
            arguments.setdefault("exclude", self._task["exclude"])
        return method(**arguments)

    return call_with_defaults


class AutoRecommender(Recommender):
    """Select, tune and blend a model within a time budget.

    ``HOALS()`` is fitted first. Another candidate replaces it only after a significant gain on
    validation data, by NDCG on implicit feedback and by RMSE on ratings.

    Parameters
    ----------
    target : mapping, optional
        The context levels to predict, such as ``{"action": "buy"}``. By default, any event is
        predicted. The target is the default ``context`` of the methods that take one, and
        supplies the modes that their ``context`` omits.
    exclude : {"context", "all"}, mapping or None, default "context"
        Which of a user's seen items are excluded, as in :meth:`recommend`. This value becomes the
        default of the methods that take ``exclude``.
    time_budget : float, default 60
        The time limit of :meth:`fit`, in seconds. The search ends earlier if it finds no gain.
    max_trials : int, optional
        The maximum number of fits in addition to the default model and the baselines. A search
        that ends at this limit, and not at `time_budget`, is reproducible.
    seed : int, default 0
        The random seed of the validation split, the search and the fits.
    keep_history : bool, default True
        Whether to keep the users' cells. Without them, the blend uses item counts only.
    horizon : "auto", "next", str or timedelta, default "auto"
        What is predicted if the tensor has times. A duration, such as ``"7D"``, is the length of
        the period after the fit, and ``"auto"`` is the period of a tenth of the events. ``"next"``
        is each user's next event, as in a session.

    Attributes
    ----------
    leaderboard_ : pandas.DataFrame
        The best validation result of each candidate, with the selected one first.
    trials_ : pandas.DataFrame
        Every validation result, in order.
    blend_ : pandas.DataFrame
        The blend's linear weights, by feature and requested action.
    fallback_ : str or None
        The reason why the model is not the complete final fit of the winner, or None if it is.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
    >>> model = dh.AutoRecommender(target={"action": "buy"}, max_trials=0).fit(tensor)
    >>> model.recommend([0], n=3)["rank"].tolist()
    [1, 2, 3]
    """

    _saved_attributes: ClassVar[dict[str, str]] = {"trials_": "trials_", "_task": "_task"}

    def __init__(
        self,
        target: ContextSpec = None,
        exclude: ExcludeSpec = "context",
        time_budget: float = 60,
        max_trials: int | None = None,
        seed: int = 0,
        keep_history: bool = True,
        horizon: Duration = "auto",
    ) -> None:
        self.target = target
        self.exclude = exclude
        self.time_budget = time_budget
        self.max_trials = max_trials
        self.seed = seed
        self.keep_history = keep_history
        self.horizon = horizon

    def fit(
        self,
        tensor: Tensor,
        y: None = None,
        validation: Split | Iterable[Split] | None = None,
        *,
        output_directory: PathOrUrl | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Fit the default model, and then any better candidate, on the whole ``Tensor``.

        Parameters
        ----------
        tensor : Tensor
            The events or ratings.
        y : None
            Ignored. It is there for scikit-learn's interface.
        validation : (train, test) or iterable of such pairs, optional
            The splits on which to compare the candidates, as tensors or DataFrames, in
            chronological order. By default, they are created from `tensor` and ``horizon``.
        output_directory : str or path-like, optional
            As in ``Recommender.fit``. The candidates are then compared on a sample of the users
            that the client can hold.
        storage_options : dict, optional
            Options of the file system of `output_directory`, such as credentials.

        Returns
        -------
        AutoRecommender
            This estimator, fitted.

        Raises
        ------
        InputError
            If a parameter is invalid, `tensor` has no rows in ``target``, or a split of
            `validation` has nothing to predict.

        Warns
        -----
        UserWarning
            If the final fit is reduced or replaced by a fallback. ``fallback_`` keeps the reason.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
        >>> model = dh.AutoRecommender(max_trials=0).fit(tensor)
        >>> "most_popular" in model.leaderboard_.index
        True
        """
        task = self._read_task(tensor, validation)
        seconds = (1 - BUDGET_MARGIN) * self.time_budget
        with (
            self._write_lock,
            open_output_directory(output_directory, storage_options) as directory,
        ):
            task = task._replace(directory=directory)
            with set_deadline(seconds), create_progress_bar(math.ceil(seconds), "Searching") as bar:
                results, chosen, (model, sweeps), fallback = run_search(tensor, task, bar)
            settings: dict[str, Any] = {
                "target": self.target,
                "exclude": self.exclude,
                "fallback": fallback,
            }
            if chosen.is_blended:
                settings["blend"] = tabulate_blend(model)
            state = {"trials_": tabulate_trials(results, chosen), "_task": copy.deepcopy(settings)}
            self._set_fitted_state(state | {"model_": model, "_sweeps": sweeps}, directory)
        if fallback:
            advice = f"A time_budget above {self.time_budget:g} allows a longer final fit."
            warnings.warn(f"{fallback} {advice}", stacklevel=2)
        return self

    def _read_task(self, tensor: Tensor, validation: Split | Iterable[Split] | None) -> SearchTask:
        """Validate the parameters against `tensor`."""
        resolve_task(tensor)
        tensor.require_training_data()
        check_choice("keep_history", self.keep_history, [True, False])
        check_positive("time_budget", self.time_budget)
        if self.max_trials is not None:
            check_integer("max_trials", self.max_trials)
        check_integer("seed", self.seed)
        check_horizon(self.horizon, tensor)
        splits = read_splits(validation, tensor)
        task = ValidationTask(self.target, self.exclude, self.horizon, splits, int(self.seed))
        check_task(tensor, task)
        max_trials = math.inf if self.max_trials is None else int(self.max_trials)
        return SearchTask(task, max_trials, bool(self.keep_history))

    @property
    def leaderboard_(self) -> pd.DataFrame:
        """The best validation result of each candidate, with the selected one first."""
        _ = self._model
        return build_leaderboard(self.trials_)

    @property
    def blend_(self) -> pd.DataFrame:
        """The blend's nonzero linear weights, by feature and requested action."""
        _ = self._model
        return self._task.get(
            "blend", pd.DataFrame(index=pd.Index([], dtype="str", name="feature"))
        )

    @property
    def fallback_(self) -> str | None:
        """The reason why the model is not the complete final fit of the winner, or None."""
        _ = self._model
        return self._task.get("fallback")  # The key is optional in a model file.

    def _repr_html_(self) -> str:
        summary = super()._repr_html_()
        if "trials_" not in vars(self):
            return summary
        notice = ""
        if self.fallback_:
            notice = f"<p><strong>Fallback:</strong> {escape(self.fallback_)}</p>"
        table = self.leaderboard_.to_html(border=0, escape=True, float_format="{:.4g}".format)
        return f"<div>{summary}{notice}<p><strong>Leaderboard</strong></p>{table}</div>"

    def _learn_attributes(self, model: FittedModel) -> FittedModel:
        return learn_attributes(model, None, int(self.seed))

    predict = _with_task_defaults(Recommender.predict)
    recommend = _with_task_defaults(Recommender.recommend)
    recommend_all = _with_task_defaults(Recommender.recommend_all)
    recommend_from = _with_task_defaults(Recommender.recommend_from)
    likeliest_users = _with_task_defaults(Recommender.likeliest_users)
    related_items = _with_task_defaults(Recommender.related_items)
    explain = _with_task_defaults(Recommender.explain)
    query_vectors = _with_task_defaults(Recommender.query_vectors)
    item_vectors = _with_task_defaults(Recommender.item_vectors)
