"""One user cannot advance a model's time, and a stream of several users does."""

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Events dated 2104")

HOUR, DAY, END = 3600, 86_400, 1_710_000_000
USERS, ITEMS = np.random.default_rng(0).integers(0, [[300], [60]], (2, 10_000))
LOG = pd.DataFrame({"user": USERS, "item": ITEMS, "time": END - np.arange(10_000) * 60})
TENSOR = dh.from_dataframe(LOG, time="time")


def create_events(users, offsets, items=1):
    return pd.DataFrame({"user": users, "item": items, "time": END + np.array(offsets)})


def get_elapsed_time(model):
    return model.model_.time_range[1] - END


@pytest.fixture
def model():
    return dh.MostPopular("1D").fit(TENSOR)


@pytest.mark.parametrize("lead", [DAY, 29 * DAY, 365 * DAY, 20 * 365 * DAY])
def test_one_user_does_not_advance_the_time(model, lead):
    expected = model.recommend([-1], 5)
    for step in range(4):
        model.update(create_events(7, lead + step * DAY + np.arange(100), items=99))
    assert get_elapsed_time(model) == 0
    actual = model.recommend([-1], 6).query("item != 99")[:5]
    assert actual["item"].tolist() == expected["item"].tolist()


def test_one_user_does_not_advance_the_time_in_small_steps(model):
    for step in range(1, 12):
        model.update(create_events(7, [step * HOUR]))
    assert get_elapsed_time(model) <= HOUR


def test_wrong_clocks_between_valid_events_do_not_confirm_each_other(model):
    for step in range(1, 6):
        model.update(create_events(step, [7 * DAY + step]))
        model.update(create_events([100, 100, 50 + step], [step * 60, 3 * DAY, 9 * DAY]))
        assert get_elapsed_time(model) == step * 60


@pytest.mark.parametrize("pause", [0, 90 * DAY, 20 * 365 * DAY])
@pytest.mark.parametrize("gap", [60, DAY])
def test_a_stream_of_single_events_advances_the_time(model, tmp_path, pause, gap):
    model.update(create_events(1, [pause + gap])).save(tmp_path / "model.zip")
    model = dh.load(tmp_path / "model.zip")
    for user in range(2, 6):
        model.update(create_events(user, [pause + user * gap]))
        assert get_elapsed_time(model) == pause + user * gap


def test_placeholders_of_many_users_do_not_advance_the_time(model):
    with pytest.warns(UserWarning, match="2099-01-01"):
        model.update(LOG[:50].assign(time="2099-01-01"))
    assert get_elapsed_time(model) == 0


def test_a_model_of_one_user_follows_that_user():
    model = dh.MostPopular("1D").fit(dh.from_dataframe(LOG.assign(user=1), time="time"))
    assert get_elapsed_time(model.update(create_events(1, [90 * DAY]))) == 90 * DAY


def test_forget_erases_an_unconfirmed_time(model):
    model.update(create_events(7, [7 * DAY])).forget([7])
    assert get_elapsed_time(model.update(create_events(8, [7 * DAY]))) == 0


def test_unconfirmed_events_keep_their_order():
    model = dh.UserHistory().fit(TENSOR)
    model.update(create_events(1000, [7 * DAY, 8 * DAY], [30, 10]))
    model.update(create_events(1000, [9 * DAY], 20))
    assert model.recommend([1000], 3, exclude=None)["item"].tolist() == [20, 10, 30]


@pytest.mark.parametrize(
    ("lead", "has_other_user"), [(90 * DAY, False), (90 * DAY, True), (80 * 365 * DAY, False)]
)
def test_a_late_session_keeps_its_order_and_gaps(lead, has_other_user):
    model = dh.HOALS(rank=4, half_life="1D").fit(TENSOR)
    session = create_events(1000, [1, DAY, 2 * DAY], [3, 2, 1])
    events = session.assign(time=session.time + lead)
    if has_other_user:
        events = pd.concat([events, create_events(1001, [0])])
    actual = model.recommend_from(events, 5)[:5]
    pd.testing.assert_frame_equal(actual, model.recommend_from(session, 5), rtol=1e-3)
