"""Three weeks of a shop's log, through the nightly job and the service together."""

import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest
from fastapi.testclient import TestClient
from helpers.fault_injection import wait_until

import daskhoals as dh

EXAMPLES = Path(__file__).parents[2] / "examples"
JOB, SERVICE = (runpy.run_path(str(EXAMPLES / name)) for name in ("nightly_job.py", "service.py"))
BUY, IN_STOCK, ITEM_COUNT = {"action": "buy"}, {"in_stock": True}, 60
FIRST_JOB, STOCK_CHANGE, ERASURE, NO_EVENTS, NO_ORDERS = 7, 8, 10, 12, 13
MANGLED_IDS, TRUNCATED_FILE, KILLED_JOB = 15, 17, 19
INVALID_BODIES = [
    ("recommend", '{"user": NaN}'),
    ("recommend", '{"user": "\\ud800"}'),
    ("recommend", '{"user": 1, "\\ud800": 1}'),
    ("recommend", '{"user": 1, "where": {"\\ud800": 1}}'),
    ("recommend", '{"user": 1, "where": {"price": {"max": 1e999}}}'),
    ("recommend", '{"user": 1, "where": {"color": "red"}}'),
    ("session", '{"events": [{"item": 3, "action": "view", "value": 1e999}]}'),
    ("related", '{"item": "\\ud800"}'),
]


class Shop:
    """The files of a shop. Day `n` is June `n`."""

    def __init__(self, directory):
        self.directory, self.model_path = directory, directory / "output" / "model.zip"
        self.log = dh.shop_log(200, ITEM_COUNT, 40).compute()[["user", "item", "action", "time"]]
        days = self.log["time"].rank(method="first").sub(1).mul(21 / len(self.log))
        self.log["time"] = pd.Timestamp("2024-06-01") + pd.to_timedelta(days, "D").dt.floor("s")
        dh.shop_catalog(ITEM_COUNT).assign(in_stock=True).to_parquet(directory / "catalog.parquet")

    def write_events(self, day):
        events = self.log[self.log["time"].dt.day == day]
        path = self.directory / f"events/date=2024-06-{day:02}/events.parquet"
        path.parent.mkdir(parents=True)
        if day == MANGLED_IDS:
            events = events.assign(item=events["item"] + 1000 * (events.index % 5 > 0))
        elif day in (NO_EVENTS, NO_ORDERS):
            events = events[(events["action"] != "buy") & (day == NO_ORDERS)]
        events.to_parquet(path, index=False)
        if day == TRUNCATED_FILE:
            path.write_bytes(path.read_bytes()[:500])
        return events

    def run_job(self, day, *options):
        paths = self.directory / "events", self.directory / "output"
        arguments = map(str, [*paths, f"--day=2024-06-{day:02}", *options])
        return JOB["run_job"](JOB["parse_arguments"](arguments))

    def read_lists(self):
        return pd.read_parquet(self.directory / "output" / "lists")


def request_items(client, endpoint, column="item", **body):
    rows = client.post(f"/{endpoint}", json=body | {"where": IN_STOCK}).raise_for_status().json()
    assert rows
    return [row[column] for row in rows]


def request_all_endpoints(client):
    session = [{"item": 3, "action": "view"}]
    return {
        *request_items(client, "recommend", user=5, n=100, context=BUY, exclude=None),
        *request_items(client, "session", events=session, exclude="all"),
        *request_items(client, "similar", "similar", item=3),
        *request_items(client, "related", "related", item=3),
    }


def kill_job(*_):
    raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore:forget erased no user")
def test_examples_survive_three_weeks(tmp_path, monkeypatch):
    shop, options, sold_out_item = Shop(tmp_path), [], 9
    for day in range(1, FIRST_JOB + 1):
        shop.write_events(day)
    assert shop.run_job(FIRST_JOB, "--catalog", tmp_path / "catalog.parquet")
    monkeypatch.setenv(SERVICE["MODEL_PATH_VARIABLE"], str(shop.model_path))
    with TestClient(SERVICE["create_app"]()) as client:
        assert sold_out_item in request_all_endpoints(client)
        for day in range(FIRST_JOB + 1, 22):
            events = shop.write_events(day)
            if day % 2 == 0 and len(events):
                dh.load(shop.model_path).update(events[events["user"] != 17]).save(shop.model_path)
            if day == STOCK_CHANGE:
                stock = pd.DataFrame({"item": [sold_out_item], "in_stock": [False]})
                dh.load(shop.model_path).update(item_features=stock).save(shop.model_path)
            if day == KILLED_JOB:
                with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                    patch.setattr(JOB["OutputDirectory"], "write_days", kill_job)
                    shop.run_job(day, *options)
            assert shop.run_job(day, *options) == (day not in (MANGLED_IDS, TRUNCATED_FILE)), day
            if day == ERASURE:
                assert 17 in set(shop.read_lists()["user"])
                (tmp_path / "erased.txt").write_text("17\r\n", encoding="utf-8-sig")
                options = ["--erased-users", tmp_path / "erased.txt"]
                assert shop.run_job(day, *options)
            lists = shop.read_lists()
            assert lists["item"].max() < ITEM_COUNT
            assert (17 in set(lists["user"])) == (day < ERASURE)
            request_all_endpoints(client)

        def get_health():
            return client.get("/health").raise_for_status().json()

        wait_until(lambda: get_health()["latest_event_time"].startswith("2024-06-21"), 60)
        assert request_all_endpoints(client) == set(range(ITEM_COUNT)) - {sold_out_item}
        assert client.post("/recommend", json={"user": 17}).json()[0]["cold"]
        body = {"user": 5, "where": {"price": {"max": 30}}}
        expected = dh.load(shop.model_path).recommend(5, where={"price": slice(None, 30)})
        assert client.post("/recommend", json=body).json() == expected.to_dict("records")
        for endpoint, body in INVALID_BODIES:
            headers = {"Content-Type": "application/json"}
            assert client.post(f"/{endpoint}", content=body, headers=headers).status_code == 422

        # A load that fails for a transient reason is retried, although the file stays the same.
        load_count = get_health()["load_count"]
        with monkeypatch.context() as patch:
            patch.setattr(dh, "load", None)
            shutil.copy(shutil.copy(shop.model_path, tmp_path / "backup.zip"), shop.model_path)
            wait_until(lambda: get_health()["load_error"], 60)
            request_all_endpoints(client)
        wait_until(lambda: get_health()["load_count"] > load_count, 60)
