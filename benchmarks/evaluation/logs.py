"""The real logs of ``next_period``, their partition, and their split by time."""

from pathlib import Path

import pandas as pd

# No constant of the product may be chosen on these logs. The headline figures come from them.
HELD_OUT_LOGS = (
    "online_retail",
    "thirty_music",
    "deskdrop",
    "amazon_toys",
    "movietweetings_100k",
    "twitter_pandora",
    "bitcoin_alpha",
)
TUNING_LOGS = (
    "complete_journey",
    "rees46_electronics",
    "lastfm_1k",
    "ml_latest_small",
    "amazon_grocery",
    "amazon_digital_music",
    "ciaodvd",
    "twitter_lastfm",
    "bitcoin_otc",
    "xmarket_ca",
    "xmarket_uk",
)
LOGS_WITH_SESSIONS = ("thirty_music", "deskdrop", "rees46_electronics", "lastfm_1k")
LOGS_WITH_REPEATS = (
    *LOGS_WITH_SESSIONS,
    "online_retail",
    "twitter_pandora",
    "complete_journey",
    "twitter_lastfm",
)
PERIODS = ("test", "validation")
TRAINING_FRACTION = 0.9


def load_period(data_directory, log, period="test"):
    """Return the training events, and the later events on their items, with codes as IDs.

    The "test" period is the last 10% of the events. The "validation" period is the last 10% of the
    events before it. Ratings are read as implicit feedback.
    """
    (path,) = Path(data_directory).glob(f"*/{log}.parquet")
    events = pd.read_parquet(path)
    if log == "online_retail":
        events = events[events["action"] == "buy"].drop(columns="action")
    events = events.filter(["user", "item", "action", "time"]).sort_values("time", kind="stable")
    if period == "validation":
        events = events[events["time"] < find_cut(events)]
    return encode_ids(*split_events(events))


def find_cut(events):
    return events["time"].quantile(TRAINING_FRACTION, interpolation="higher")


def split_events(events):
    """Return the first 90% of `events` by time, and the later events on their items."""
    is_earlier = events["time"] < find_cut(events)
    train, later = events[is_earlier], events[~is_earlier]
    return train, later[later["item"].isin(train["item"])]


def encode_ids(train, later):
    """Replace the IDs by codes. The users of `train` get the lowest ones."""
    users = pd.Index(pd.concat([train["user"], later["user"]]).unique())
    items = pd.Index(train["item"].unique()).sort_values()
    return tuple(
        side.assign(user=users.get_indexer(side["user"]), item=items.get_indexer(side["item"]))
        for side in (train, later)
    )
