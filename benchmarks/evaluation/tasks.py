"""The tasks of ``next_period``: which lists are requested, and how they are scored."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import daskhoals as dh
from benchmarks.evaluation.logs import LOGS_WITH_REPEATS, LOGS_WITH_SESSIONS

TASKS = ("new", "repeats", "session", "buy_again", "unknown")
LIST_LENGTH = 10
MAX_USERS = 3000
SESSION_TIMEOUT = pd.Timedelta("30min")
MAX_SESSION_EVENTS = 5


@dataclass(frozen=True)
class Task:
    """The requests of one task on one period. In "session", each session is a new user."""

    name: str
    relevant_pairs: pd.DataFrame
    candidate_pairs: pd.DataFrame | None = None
    session_events: pd.DataFrame | None = None

    @property
    def users(self):
        return np.unique(self.relevant_pairs["user"])

    @property
    def exclude(self):
        return None if self.name in ("repeats", "buy_again") else "all"


def list_tasks(log):
    """Return the names of the tasks that apply to `log`."""
    logs = {
        "repeats": LOGS_WITH_REPEATS,
        "buy_again": LOGS_WITH_REPEATS,
        "session": LOGS_WITH_SESSIONS,
    }
    return [name for name in TASKS if name not in logs or log in logs[name]]


def build_task(name, train, later, max_users=MAX_USERS):
    """Return the task `name` for a seeded sample of the users of `later`."""
    if name == "session":
        return build_session_task(later, max(train["user"].max(), later["user"].max()), max_users)
    own_pairs = train[["user", "item"]].drop_duplicates()
    pairs = later[["user", "item"]].drop_duplicates()
    pairs = pairs[pairs["user"].isin(train["user"]) != (name == "unknown")]
    if name in ("new", "buy_again"):
        pairs = pairs.merge(own_pairs, how="left_anti" if name == "new" else "inner")
    users = np.random.default_rng(0).permutation(np.unique(pairs["user"]))[:max_users]
    candidate_pairs = own_pairs[own_pairs["user"].isin(users)] if name == "buy_again" else None
    return Task(name, pairs[pairs["user"].isin(users)], candidate_pairs)


def build_session_task(later, last_user, max_sessions):
    """Cut each session before a random event, 2nd to 6th, whose item is new to the session."""
    events = later.sort_values(["user", "time"], kind="stable", ignore_index=True)
    is_start = ~(events.groupby("user")["time"].diff() <= SESSION_TIMEOUT)
    events["user"] = last_user + is_start.cumsum()
    positions = events.groupby("user").cumcount()
    is_target = positions.between(1, MAX_SESSION_EVENTS) & ~events.duplicated(["user", "item"])
    targets = events[is_target].sample(frac=1, random_state=0).drop_duplicates("user")
    targets = targets.sample(frac=1, random_state=1).head(max_sessions)
    target_rows = events["user"].map(pd.Series(targets.index, targets["user"]))
    return Task("session", targets[["user", "item"]], None, events[events.index < target_rows])


def score_lists(lists, task):
    """Return the mean "ndcg" and "hit_rate" of `lists`, whose rows are in each user's order."""
    lists = lists[["user", "item"]].assign(index=lists.groupby("user").cumcount())
    hits = lists[lists["index"] < LIST_LENGTH].merge(task.relevant_pairs)
    discounts = 1 / np.log2(2 + np.arange(LIST_LENGTH))
    relevant_counts = task.relevant_pairs["user"].value_counts().clip(upper=LIST_LENGTH)
    ideal_gains = discounts.cumsum()[relevant_counts[hits["user"]] - 1]
    return {
        "ndcg": float((discounts[hits["index"]] / ideal_gains).sum() / len(relevant_counts)),
        "hit_rate": hits["user"].nunique() / len(relevant_counts),
    }


def build_tensor(train):
    return dh.from_dataframe(train, context=train.columns.intersection(["action"]), time="time")


def score_estimator(model, task):
    """Return the result of `score_lists` for an estimator that is fitted on `build_tensor`."""
    if task.name == "session":
        lists = model.recommend_from(task.session_events, LIST_LENGTH, exclude=task.exclude)
    else:
        lists = model.recommend(
            task.users, LIST_LENGTH, exclude=task.exclude, items=task.candidate_pairs
        )
    return score_lists(lists, task)
