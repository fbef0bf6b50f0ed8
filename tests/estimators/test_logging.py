import logging

import daskhoals as dh


def test_records_describe_each_step_and_hold_no_user_id(caplog, capsys, tmp_path):
    log = dh.shop_log(60, 40, 12).compute()
    log = log.assign(user="secret-" + log["user"].astype(str))
    with caplog.at_level(logging.DEBUG, "daskhoals"):
        tensor = dh.from_dataframe(log, context="action", time="time")
        model = dh.HOALS(rank=4, n_iter=3).fit(tensor)
        model.update(log[:5]).forget(["secret-3"]).save(tmp_path / "model.zip")
        dh.load(tmp_path / "model.zip").recommend(["secret-1"])
    final_loss = model.history_["loss"].iloc[-1]
    for expected in f"{tensor.nnz} cells", "rank=(4, 4", f"{final_loss:.6g}", "Stage", "Saved":
        assert expected in caplog.text
    assert "secret" not in caplog.text
    assert max(record.levelno for record in caplog.records) <= logging.INFO
    assert capsys.readouterr() == ("", "")
