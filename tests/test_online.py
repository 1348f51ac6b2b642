"""`assign` is stable, and `abtest` keeps its promises on real users."""

import hashlib
import json
import os
import re
import subprocess
import sys
from functools import cache
from urllib.error import HTTPError
from urllib.request import urlopen

import numpy as np
import pandas as pd
import pytest
from chapters import ROOT, cells_of, source_of
from conftest import data_path, require
from outcomes import CASES, START, run_of
from peer_envs import run_peer
from typer.testing import CliRunner

import noverec_nb as nr
from noverec_nb.api.cli import app
from noverec_nb.experiment.effects import effect
from noverec_nb.experiment.online import Activity, Span, size_for

DAY = 86_400
BEGIN = START + 20 * DAY


def test_the_arm_is_the_documented_hash_whatever_holds_the_id(save):
    ids = [0, 7, 12347, 2**63 - 1, "ann", "crème", "85123A"]
    numbers = [int.from_bytes(hashlib.sha256(f"spring:{id_}".encode()).digest()[:8]) for id_ in ids]
    for share in [0, 0.1, 0.5, 0.9, 1]:
        expected = ["treatment" if number < share * 2**64 else "control" for number in numbers]
        assert nr.assign(ids, "spring", share)["arm"].tolist() == expected
    plain = nr.assign(range(200), "spring")
    file = save("\ufeffCustomerID;x\r\n" + "".join(f" {user:05}.0 ;1\r\n" for user in [*range(200), 3]))
    log = nr.read(pd.DataFrame({"user_id": range(200), "item_id": 1}))
    for users in [np.arange(200.0), [*map(str, range(200)), None, 5], file, str(file), log]:
        assert nr.assign(users, "spring")["arm"].equals(plain["arm"])
    assert nr.assign([], "spring").empty


def test_shares_are_kept_names_are_independent_and_a_larger_share_only_adds():
    tenth, half, other = (
        nr.assign(range(50_000), name, share)["arm"] == "treatment"
        for name, share in [("a", 0.1), ("a", 0.5), ("b", 0.5)]
    )
    np.testing.assert_allclose([tenth.mean(), half.mean(), (half & other).mean()], [0.1, 0.5, 0.25], atol=0.007)
    assert half[tenth].all()


@cache
def made(users=3000, loss=0.0):
    """Twenty days before `BEGIN` and twenty after, the arms, and the items."""
    rng = np.random.default_rng(0)
    arms = nr.assign([f"u{user}" for user in range(users)], "made")
    kept = 1 - loss * np.outer(arms["arm"] == "treatment", np.arange(40) >= 20)
    user, day = np.divmod(np.arange(users * 40).repeat(rng.poisson(rng.gamma(1, 0.5, (users, 1)) * kept).ravel()), 40)
    times = START + day * DAY + rng.integers(DAY, size=len(day))
    log = pd.DataFrame({"user_id": arms["user_id"].to_numpy()[user], "item_id": rng.zipf(1.3, len(day)) % 200})
    items = pd.DataFrame({"item_id": range(200), "genres": np.arange(200) % 7, "price": np.arange(200) % 9 - 1.0})
    return log.assign(timestamp=times), arms, items.astype({"genres": str})


def test_every_measure_is_a_plain_mean_over_the_users_of_an_arm():
    log, arms, items = made()
    log = log.query("timestamp >= @BEGIN").drop_duplicates(["user_id", "timestamp"]).sort_values("timestamp")
    users = (
        log.drop_duplicates(["user_id", "item_id"])
        .groupby("item_id")
        .size()
        .sort_values(ascending=False, kind="stable")
    )
    rows = log.merge(items).assign(tail=lambda rows: rows["item_id"].map(users.cumsum() - users >= users.sum() / 2))
    last = rows.drop_duplicates(["user_id", "item_id"]).groupby("user_id").tail(20)
    pairs = last.merge(last, on="user_id").query("item_id_x != item_id_y")
    by_user = rows.groupby("user_id").agg(choices=("tail", "size"), value=("price", "sum"), tail=("tail", "sum"))
    by_user = by_user.reindex(arms["user_id"], fill_value=0)
    by_user.insert(1, "active", by_user["choices"] > 0)
    by_user["variety"] = (pairs["genres_x"] != pairs["genres_y"]).groupby(pairs["user_id"]).mean()
    means = by_user.groupby(arms["arm"].to_numpy()).mean().T
    for source, table in [(log, items), (rows[[*log, "price"]], items.drop(columns="price"))]:
        found = nr.abtest(source, arms, BEGIN, table, value="price").table
        assert found["metric"].tolist() == ["choices", "active", "value", "tail choices", "variety"]
        np.testing.assert_allclose(found[["control", "treatment"]], means)
        np.testing.assert_allclose(found["change"], means["treatment"] / means["control"] - 1)


def test_one_look_agrees_with_tea_tasting(tmp_path):
    require(os.environ.get("NOVEREC_PEERS") == "1", "installs another environment; set NOVEREC_PEERS=1 to run")
    log, arms, _ = made(loss=0.1)
    counts = pd.crosstab(log["user_id"], log["timestamp"] >= BEGIN).reindex(arms["user_id"], fill_value=0)
    arms.assign(earlier=counts[False].to_numpy(), choices=counts[True].to_numpy()).to_parquet(
        tmp_path / "users.parquet"
    )
    theirs = json.loads(run_peer("tea-tasting", ROOT / "tests/peers/with_tea_tasting.py", tmp_path / "users.parquet"))
    for name, rows in {"plain": log.query("timestamp >= @BEGIN"), "adjusted": log}.items():
        ours = nr.abtest(rows, arms, BEGIN, looks="once").choices
        np.testing.assert_allclose(ours[:3], theirs[name][:3], rtol=0.002)
        np.testing.assert_allclose(ours[3:5], theirs[name][3:], atol=0.1 * (ours.high - ours.change))


@pytest.mark.parametrize("loss, verdict", [(0, "kept"), (0.05, "undecided"), (0.15, "lost")])
@pytest.mark.parametrize("arm", ["control", "treatment"])
def test_one_very_heavy_user_does_not_decide(loss, verdict, arm):
    log, arms, _ = made(10_000, loss)
    crawler = pd.DataFrame({"user_id": arms.query("arm == @arm")["user_id"].iloc[0], "item_id": range(60_000)})
    with_crawler = nr.abtest(pd.concat([log, crawler.assign(timestamp=BEGIN + DAY)]), arms, BEGIN)
    assert nr.abtest(log, arms, BEGIN).verdict == with_crawler.verdict == verdict
    assert with_crawler.sizes.set_index("arm")["capped"].to_dict() == {"control": 0, "treatment": 0, arm: 1}


@pytest.mark.parametrize(
    "change, share, cause",
    [
        (lambda arms: arms, 0.4, "a share of 40%"),
        (lambda arms: arms.drop(arms.query("arm == 'control'").index[:300]), 0.5, "a share of 50%"),
        (lambda arms: pd.concat([arms, arms[:20].assign(arm="control")]), 0.5, "users in both arms"),
        (lambda arms: arms.query("arm == 'control'"), 0.5, "No user is in the treatment"),
    ],
)
def test_arms_that_cannot_be_trusted_are_invalid_with_the_cause(change, share, cause, tmp_path):
    log, arms, _ = made()
    test = nr.abtest(log, change(arms), BEGIN, share=share)
    assert test.verdict == "invalid" and cause in test.summary
    assert cause in (page := test.save(tmp_path / "test").read_text(encoding="utf-8")) and "<img" not in page


def test_the_same_test_however_it_is_written(save):
    log, arms, _ = made()
    plain = nr.abtest(log, arms, BEGIN).table
    typed = arms.replace({"control": " Control", "treatment": "NEW lists"}).set_axis(["Kunde", "Variant"], axis=1)
    file = save(pd.concat([typed, typed[:5]]).to_csv(sep=";").encode("utf-16"), "arms.csv")
    start = pd.Timestamp(BEGIN, unit="s")
    after = pd.concat([log, log.assign(timestamp=log["timestamp"] + 50 * DAY)])
    for test in [
        nr.abtest(log.rename(columns={"user_id": "Kunde"}), file, str(start), columns="user=Kunde"),
        nr.abtest(log, file, start.tz_localize("UTC").tz_convert("Asia/Tokyo"), columns="user=Kunde"),
        nr.abtest(log.assign(timestamp=1000 * log["timestamp"]).sample(frac=1, random_state=0), arms[::-1], BEGIN),
        nr.abtest(log.assign(timestamp=log["timestamp"] - START), arms, BEGIN - START),
        nr.abtest(after, arms, BEGIN, end=BEGIN + 25 * DAY),
    ]:
        pd.testing.assert_frame_equal(test.table, plain)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"start": None}, "no `start`"),
        ({"start": "2031-01-01"}, "no choice from 2031-01-01 on"),
        ({"start": "01/02/2024"}, "year first"),
        ({"share": 1}, "leaves an arm empty"),
        ({"looks": "often"}, "`looks`"),
        ({"value": "cost"}, "names the column 'cost'"),
        ({"arms": pd.DataFrame({"user_id": ["u1", "u2"], "arm": ["A", "B"]})}, "Call one of them control"),
        ({"arms": pd.DataFrame({"user_id": ["u1", "u2"], "arm": ["control", None]})}, "names no arm"),
        ({"arms": nr.assign(range(100), "made")}, "No user of the arms"),
    ],
)
def test_a_test_that_cannot_be_read_is_refused(change, message):
    log, arms, _ = made()
    with pytest.raises(nr.InputError, match=message):
        nr.abtest(log, **{"arms": arms, "start": BEGIN, **change})


def test_the_commands_give_the_librarys_answer_and_name_no_user(tmp_path):
    log, arms, _ = made(loss=0.3)
    log.to_csv(file := tmp_path / "<b>log.csv", index=False)
    arms[["user_id"]].to_csv(users := tmp_path / "users.csv", index=False)
    CliRunner().invoke(app, ["assign", str(users), "--name", "made", "--out", str(tmp_path / "arms.xlsx")])
    arguments = [str(file), str(tmp_path / "arms.xlsx"), "--start", str(BEGIN), "--out", str(tmp_path / "test")]
    said = json.loads(CliRunner().invoke(app, ["abtest", *arguments, "--json"]).stdout)
    test = nr.abtest(log, arms, BEGIN)
    assert said["verdict"] == test.verdict == "lost"
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "test/table.csv"), test.table, check_dtype=False)
    assert test.by_day["day"].tolist() == list(range(1, 21))
    assert test.by_day["change"][6] == nr.abtest(log, arms, BEGIN, end=BEGIN + 7 * DAY).choices.change
    saved = "".join(
        re.sub(r"base64,\S+", "", path.read_text(encoding="utf-8")) for path in (tmp_path / "test").iterdir()
    )
    assert not re.search(r"\bu[0-9]+\b", saved) and "&lt;b&gt;log" in saved
    assert CliRunner().invoke(app, ["abtest", *arguments[:-1], str(tmp_path)]).exit_code == 2


@cache
def real(name):
    """A log; the start of its last four weeks; and for users known by then, their choices so far on each day."""
    if name == "complete-journey":
        data = nr.read(data_path(name) / "transactions.parquet")
    else:
        data = nr.read(data_path(name) / "online-retail.csv.gz")
    everyone = Activity(data, np.arange(data.n_users))
    start = everyone.times.max() + 1 - 28 * DAY
    known = Activity(data, np.flatnonzero(everyone.before("choices", start)[0]))
    days = np.array([known.measure("choices", Span(start, start + day * DAY)) for day in range(1, 29)])
    return known, start, days


REAL = ["complete-journey", "online-retail"]


@pytest.mark.parametrize("name", REAL)
def test_on_500_splits_of_real_users_the_intervals_hold_zero(name):
    known, start, _ = real(name)
    rng = np.random.default_rng(0)
    for measure in ["choices", "active", "tail choices", "variety"]:
        values = known.measure(measure, Span(start, np.inf))
        earlier = known.before(measure, start)
        for looks, share in [("daily", 0.5), ("daily", 0.1), ("once", 0.5)][: 3 if measure == "choices" else 1]:
            found = [effect(values, rng.random(len(values)) < share, earlier, looks) for _ in range(500)]
            assert np.mean([each.low <= 0 <= each.high for each in found]) >= 0.94, (measure, looks, share)


@pytest.mark.parametrize("name", REAL)
def test_a_loss_just_over_the_budget_is_seldom_kept_in_28_daily_looks(name):
    known, start, days = real(name)
    earlier = known.before("choices", start)
    rng = np.random.default_rng(0)
    kept = []
    for _ in range(200):
        treated = rng.random(days.shape[1]) < 0.5
        thinned = rng.binomial(np.diff(days, axis=0, prepend=0).astype(int), 1 - 0.051 * treated).cumsum(axis=0)
        kept.append(any(effect(1.0 * day, treated, earlier).verdict(0.05) == "kept" for day in thinned))
    assert np.mean(kept) <= 0.05


def test_the_earlier_rows_halve_the_users_and_the_advised_size_has_its_power():
    known, start, days = real("complete-journey")
    test = nr.abtest(known.data, nr.assign(known.data, "any"), start)
    assert test.precision_gained > 2
    size = size_for(known.data, 0.05)
    assert (size.days, size.known) == (28, len(known.users))
    earlier = known.before("choices", start)
    drawn = np.random.default_rng(0).integers(size.known, size=(200, 2 * int(size.users)))
    treated = np.arange(drawn.shape[1]) % 2 == 0
    verdicts = [effect(days[-1][users], treated, [own[users] for own in earlier]).verdict(0.05) for users in drawn]
    assert 0.72 < verdicts.count("kept") / len(verdicts) < 0.9


def test_the_first_screen_gives_that_size():
    log, items = CASES["ship"][1]()
    log = log.sample(frac=0.8, random_state=0)  # With 24 rows each, the earlier ones would foretell the rest.
    start = log["timestamp"].max() + 1 - 28 * DAY
    spans = {"earlier": log["timestamp"] < start, "recent": log["timestamp"].between(start - 28 * DAY, start - 1)}
    users = pd.DataFrame({**spans, "choices": log["timestamp"] >= start}).groupby(log["user_id"]).sum()
    design = np.column_stack([np.ones(len(users)), users[list(spans)]])
    left = users["choices"] - design @ np.linalg.lstsq(design, users["choices"], rcond=None)[0]
    expected = (3 + 0.8416) ** 2 * left.var() * (1 + 0.9**2) / (0.1 * users["choices"].mean()) ** 2
    said = re.search(
        r"about ([0-9,]+) users in each arm for 28 days, "
        r"which is more than this log can supply \(it had 400 users",
        nr.run(log, items, budget=0.1).summary,
    )
    assert 1 <= float(said[1].replace(",", "")) / expected < 1.12


def test_the_guides_service_answers_as_the_library_does(tmp_path):
    sources = [source_of(cell) for cell in cells_of(ROOT / "nbs/02_guides/04_after_shipping.ipynb")]
    shown = [source for source in sources if source.startswith(("import json", "def make_service"))]
    start = "service = make_service('run', 'august'); print(service.server_port, flush=True); service.serve_forever()"
    run = run_of("ship")
    run.save(tmp_path / "run")
    models = {"control": run.recommender("accurate"), "treatment": run.recommender()}
    users = [f"user-{number}" for number in range(12)] + ["newcomer"]
    arms = nr.assign(users, "august").set_index("user_id")["arm"]
    rows = pd.DataFrame({"user_id": users, "item_id": range(13), "timestamp": run.data.sorted_times[-1] + 60})
    command = [sys.executable, "-c", "\n".join([*shown, start])]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as service:
        try:
            address = f"http://127.0.0.1:{int(service.stdout.readline())}"
            before = json.load(urlopen(f"{address}/lists?user=newcomer"))
            with pytest.raises(HTTPError, match="400"):
                urlopen(f"{address}/rows", b'[{"user_id": "no item"}]')
            assert json.load(urlopen(f"{address}/rows", rows.to_json(orient="records").encode())) == {"rows": 13}
            answers = {user: json.load(urlopen(f"{address}/lists?user={user}")) for user in users}
        finally:
            service.terminate()
    for model in models.values():
        model.observe(rows)
    assert arms.nunique() == 2 and answers["newcomer"] != before
    for user, arm in arms.items():
        assert answers[user] == {"arm": arm, "items": models[arm].recommend(user)["item_id"].tolist()}
