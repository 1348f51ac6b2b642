"""What is served is what was tested: a recommender that observes rows gives the replay's own lists."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from outcomes import START, made_log, news_log
from typer.testing import CliRunner

import noverec_nb as nr
from noverec_nb.api.cli import app
from noverec_nb.core.messages import collect_notes
from noverec_nb.core.state import State
from noverec_nb.data.replay import Replay
from noverec_nb.scorers.ease import EASE
from noverec_nb.scorers.trending import Trending

DAY = 86_400
KEYS = ["user_id", "timestamp", "rank"]


@pytest.fixture(scope="module")
def news():
    return news_log(days=60, users=300)


@pytest.fixture(scope="module")
def nightly(news):
    return nr.run(news)


@pytest.fixture(scope="module")
def live(news):
    return nr.run(news, refresh="live")


def window_starts(result):
    return Replay(result.data, refresh=result.certificate.conditions.refresh).starts


def served_in_order(result, log, system, times, refits):
    """The lists of a service that observes the log, is refitted at `refits`, and is asked at `times`."""
    asked = result.lists.query("system == @system").drop_duplicates(["user_id", "timestamp"])
    whole = result.recommender(system)
    tables = []
    known_until = None
    for time in times:
        if known_until is None or time in refits:
            known_until = max(start for start in refits if start <= time)
            model = whole.refit(log[log["timestamp"] < known_until])
        model.observe(log[log["timestamp"].between(known_until, time, inclusive="left")])
        known_until = time
        tables.append(model.recommend(asked["user_id"][asked["timestamp"] == time], at=time).assign(timestamp=time))
    return pd.concat(tables)


def assert_as_tested(result, system, served):
    tested = result.lists.query("system == @system and timestamp in @served.timestamp")
    assert len(served) == len(tested) > 0
    served, tested = (each.sort_values(KEYS, ignore_index=True) for each in [served, tested])
    assert (served["item_id"].astype(str) == tested["item_id"].astype(str)).all()
    np.testing.assert_allclose(served["score"], tested["score"], rtol=1e-3, atol=1e-5)


def last_window(result, most=None):
    times = np.unique(result.lists["timestamp"])
    return times[times >= window_starts(result)[-1]][:most]


@pytest.mark.parametrize("system", ["discovery", "accurate", "trending", "popular", "itemknn", "hybrid-after"])
def test_one_fit_gives_the_replays_lists_day_by_day(news, nightly, system):
    assert nightly.certificate.conditions.refresh == "1d" and nightly.certificate.rung > 0
    served = served_in_order(nightly, news, system, last_window(nightly), window_starts(nightly))
    assert_as_tested(nightly, system, served)


@pytest.mark.parametrize("system", ["discovery", "accurate", "trending"])
def test_one_fit_gives_the_replays_lists_event_by_event(news, live, system):
    assert len({ascent.rung for ascent in live.certificate.ascents.values()}) == 2
    served = served_in_order(live, news, system, last_window(live, 250), window_starts(live))
    assert_as_tested(live, system, served)


class OwnFactors:
    """A model that is no sum over the history, and knows only the items of its fit."""

    def fit(self, data):
        self.ease = EASE().fit(data)
        return self

    def score(self, histories):
        return np.tanh(self.ease.score(histories))


def shop_with_events():
    """Views, purchases and returns, with repeats, baskets and products that come out as the year goes on."""
    log, items = made_log(150, by_taste=0.6, fashions=4)
    rng = np.random.default_rng(0)
    log = pd.concat([log, log.sample(frac=0.4, random_state=0).assign(timestamp=lambda t: t["timestamp"] + 20 * DAY)])
    log = log[log["timestamp"] > START + log["item_id"] * 0.8 * DAY]
    log = log.assign(
        timestamp=log["timestamp"] // (3 * DAY) * (3 * DAY) * 1000,
        event=rng.choice(["view", "buy"], len(log)),
        quantity=rng.choice([1, 1, 1, 2, -1], len(log)),
    )
    return log, items.assign(brand=items["item_id"] % 7)


@pytest.mark.parametrize("refresh", ["live", "7d"])
@pytest.mark.parametrize(
    "options",
    [
        {"repeats": True, "target": "buy", "events": "view=1,buy=4", "seed": 3},
        {"items": True, "rules": nr.Rules(exclude=[5], at_most={"brand": 2}, pin={390: 2})},
        {"model": OwnFactors()},
    ],
    ids=["repeats", "rules", "model"],
)
def test_the_lists_are_the_replays_under_other_options(options, refresh):
    log, items = shop_with_events()
    options = options | {"items": items if "items" in options else None}
    result = nr.run(log, refresh=refresh, budget=0.3, **options)
    assert result.certificate.verdict == "kept"
    served = served_in_order(result, log, "discovery", last_window(result), window_starts(result))
    assert_as_tested(result, "discovery", served)


def ndcg_by_user(lists, targets):
    request = ["user_id", "timestamp"]
    hits = lists.merge(targets)
    gained = hits.assign(gain=1 / np.log2(hits["rank"] + 1)).groupby(request)["gain"].sum()
    counts = targets.groupby(request).size()
    ideal = np.cumsum(1 / np.log2(np.arange(2, 12)))[counts.clip(upper=10) - 1]
    return (gained.reindex(counts.index, fill_value=0) / ideal).groupby("user_id").mean()


@pytest.mark.parametrize("name", ["news", "deskdrop"])
@pytest.mark.parametrize("every_night", [False, True], ids=["observe", "refit"])
def test_a_nightly_job_gets_the_reported_accuracy_and_keeps_the_budget(name, every_night, news, nightly, real_data):
    log, result = (news, nightly)
    if name == "deskdrop":
        data = nr.read(real_data("deskdrop/users_interactions.csv.gz"), columns="user=personId,item=contentId")
        log, result = data.events, nr.run(data)
    # Refitting deskdrop takes a second, so it is asked on every fifth night.
    nights = np.unique(result.lists["timestamp"])[:: 5 if name == "deskdrop" and every_night else 1]
    refits = nights if every_night else window_starts(result)
    targets = result.heldout.query("split == 'test' and timestamp in @nights").drop(columns="split")
    accurate, discovery = (
        ndcg_by_user(served_in_order(result, log, system, nights, refits), targets)
        for system in ["accurate", "discovery"]
    )
    reported = ndcg_by_user(result.lists.query("system == 'accurate'"), targets)
    lost = (accurate - discovery) / accurate.mean()
    assert result.verdict == "kept" and accurate.mean() >= 0.9 * reported.mean()
    assert lost.mean() - 2 * lost.sem() <= 0.05


def test_no_pair_of_a_news_list_is_skipped_in_ild(news, nightly):
    """The distances are those at the end of the list's window."""
    lists = nightly.lists.query("system == 'accurate'")
    ends = np.append(window_starts(nightly), np.inf)
    values = {}
    for (user, time), items in lists.groupby(["user_id", "timestamp"])["item_id"]:
        end = ends[ends > time][0]
        if end not in values:
            table = pd.crosstab(*(news[name][news["timestamp"] < end] for name in ["item_id", "user_id"]))
            values[end] = table.div(np.linalg.norm(table, axis=1), axis=0), []
        vectors = values[end][0].loc[items].to_numpy()
        values[end][1].append((user, 1 - (vectors @ vectors.T)[np.triu_indices(len(items), 1)].mean()))
    by_user = pd.DataFrame([row for _, rows in values.values() for row in rows]).groupby(0)[1].mean()
    reported = nightly.metrics.query("system == 'accurate' and split == 'test'")["ILD@10"].item()
    assert reported == pytest.approx(by_user.mean())


# Observing


@pytest.fixture
def early(news, live):
    """A live recommender that knows the first nine tenths of the log, and the rest of the rows."""
    cut = len(news) * 9 // 10
    return live.recommender().refit(news[:cut]), news[cut:]


def everyones(model):
    lists = model.recommend().astype({"user_id": str, "item_id": str})
    return lists.sort_values(["user_id", "rank"], ignore_index=True)


def alike(model, other):
    """Are the lists the same? New items get their codes as they come, so a sum may be rounded otherwise."""
    own, others = everyones(model), everyones(other)
    return own.drop(columns="score").equals(others.drop(columns="score")) and np.allclose(
        own["score"], others["score"], 1e-4
    )


@pytest.mark.parametrize("pieces", [1, 7, 40])
def test_rows_may_come_late_and_in_any_order(news, live, early, pieces):
    model, later = early
    later = later.assign(timestamp=later["timestamp"] // 3600 * 3600)  # Many tie, and some are before the fit's end.
    later = pd.concat([later, later[:30].assign(user_id="a newcomer"), later[:20].assign(timestamp=START + 9 * DAY)])
    in_order = pickle.loads(pickle.dumps(model))
    in_order.observe(later)
    shuffled = later.sample(frac=1, random_state=pieces)
    for piece in range(pieces):
        model.observe(shuffled[piece::pieces])
    assert alike(model, in_order) and "a newcomer" in set(everyones(model)["user_id"])
    assert everyones(model.refit()).equals(everyones(model.refit(pd.concat([news[: len(news) * 9 // 10], later]))))


@pytest.mark.parametrize(
    "respelt",
    [
        lambda rows: rows.assign(timestamp=rows["timestamp"] * 1000),
        lambda rows: rows.assign(
            timestamp=pd.to_datetime(rows["timestamp"], unit="s", utc=True).dt.tz_convert("Asia/Tokyo")
        ),
        lambda rows: rows.assign(timestamp=pd.to_datetime(rows["timestamp"], unit="s").astype(str)),
        lambda rows: rows.assign(timestamp=rows["timestamp"].astype(float), user_id=" " + rows["user_id"]),
        lambda rows: rows.assign(rating=0, event="skip").rename(columns={"user_id": "userId"}),
    ],
    ids=["milliseconds", "Tokyo", "text", "floats and spaces", "more columns"],
)
def test_rows_mean_the_same_however_they_are_written(early, respelt):
    model, later = early
    other = model.refit()
    model.observe(later)
    other.observe(respelt(later))
    assert alike(model, other)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda rows: rows.drop(columns="timestamp"), "no times"),
        (lambda rows: rows.assign(timestamp=np.arange(len(rows))), "not of the same kind"),
        (lambda rows: rows.drop(columns="item_id"), "item"),
    ],
)
def test_rows_that_cannot_be_taken_in_change_nothing(early, change, words):
    model, later = early
    before = everyones(model)
    with pytest.raises(nr.InputError, match=words):
        model.observe(change(later))
    model.observe(later[:0])
    assert everyones(model).equals(before)


def test_save_keeps_what_was_observed(early, tmp_path):
    model, later = early
    loaded = nr.Recommender.load(model.save(tmp_path / "first"))
    for each in [model, loaded]:
        each.observe(later[:200])
    loaded = nr.Recommender.load(loaded.save(tmp_path / "second"))
    assert everyones(loaded).equals(everyones(model))
    for each in [model, loaded]:
        each.observe(later[200:])
    assert everyones(loaded).equals(everyones(model)) and not everyones(model).equals(everyones(model.refit()))


def test_a_request_sees_all_of_a_call_of_observe_or_none(early):
    model, later = early
    users = later["user_id"].unique()[:5]
    pieces = [later[start : start + 20] for start in range(0, 400, 20)]
    alone = model.refit()
    possible = {tuple(alone.recommend(users)["item_id"])}
    for piece in pieces:
        alone.observe(piece)
        possible.add(tuple(alone.recommend(users)["item_id"]))
    with ThreadPoolExecutor(4) as threads:
        writing = threads.submit(lambda: [model.observe(piece) for piece in pieces])
        seen = set(threads.map(lambda _: tuple(model.recommend(users)["item_id"]), range(200)))
        writing.result()
    assert seen <= possible and everyones(model).equals(everyones(alone))


def test_a_trend_goes_on_far_beyond_the_runs_log():
    """With a half-life of one row, the totals would overflow after 1,024 rows."""
    log = pd.DataFrame({"user_id": range(3000), "item_id": np.arange(3000) % 3, "timestamp": range(3000)})
    data = nr.read(log)
    state = State.of(data.before(10))
    trend = Trending(half_life=0.1).follow(state)
    for first in range(10, 3000, 230):
        state.observe(data.every_row.at((data.timestamps >= first) & (data.timestamps < first + 230)))
        latest = (len(state) - 1) % 3
        np.testing.assert_allclose(np.roll(trend.score(data.histories([0]))[0], 2 - latest), [1 / 4, 1 / 2, 1], 1e-6)


def test_an_items_table_stays_the_catalogue(blend_run):
    log, items = made_log(400, by_taste=0.6, fashions=4)
    model = blend_run.recommender("trending")
    rush = pd.DataFrame({"user_id": range(300), "item_id": 999, "timestamp": log["timestamp"].max() + 1})
    with collect_notes() as notes:
        model.observe(rush)
    assert "lacks 1 new item" in notes[0] and 999 not in set(model.recommend("user-1")["item_id"])
    today = pd.concat([items, items[:1].assign(item_id=999)])
    assert model.refit(items=today).recommend("user-1")["item_id"][0] == 999


# Asking


def test_the_time_decides_the_situation_and_its_rung(news, live):
    model = live.recommender()
    user, _, latest = news.iloc[-1]
    for situation, pause in {"same visit": 60, "new visit": 3 * 3600}.items():
        with collect_notes(quiet=True):
            rung = live.recommender(f"rung-{live.certificate.ascents[situation].rung}")
        assert model.recommend(user, at=latest + pause).equals(rung.recommend(user, at=latest + pause))
    assert model.recommend(user).equals(model.recommend(user, at=latest + 1))
    assert not model.recommend(user).equals(model.recommend(user, visit="new"))


def test_a_nightly_list_is_for_the_start_of_a_day(news, nightly):
    model = nightly.recommender()
    midnight = (news["timestamp"].max() // DAY + 1) * DAY
    afternoon = pd.Timestamp(midnight + 15 * 3600, unit="s")
    assert model.recommend().equals(model.recommend(at=afternoon))
    assert not model.recommend().equals(model.recommend(at=midnight - 1))


def test_a_history_comes_after_the_users_known_rows(news, live):
    model = live.recommender()
    own = news["item_id"][news["user_id"] == "reader-3"].tolist()
    clicks = [item for item in model.recommend("reader-3")["item_id"][:2]]
    lists = model.recommend("reader-3", history=clicks, explain=True)
    assert set(lists["user_id"]) == {"reader-3"} and not set(lists["item_id"]) & {*own, *clicks}
    assert lists["item_id"].equals(model.recommend(history=[*own, *clicks])["item_id"])
    with pytest.raises(nr.InputError, match="one user"):
        model.recommend(["reader-3", "reader-4"], history=clicks)


def test_a_departure_from_the_test_gets_one_note(news, nightly, live):
    def said(call):
        with collect_notes(quiet=True) as notes:
            call()
        return [text for text in notes if "guarantee does not cover" in text]

    model = nightly.recommender()
    story = [news["item_id"].iloc[-1]]
    assert not said(lambda: model.recommend("reader-1", exclude=story))
    assert not said(lambda: live.recommender().recommend("reader-1", history=story))
    assert not said(lambda: nightly.recommender(f"rung-{nightly.certificate.rung}"))
    assert len(said(lambda: model.recommend("reader-1", k=5))) == 1
    assert len(said(lambda: model.recommend("reader-1", k=5, history=story))) == 1
    assert len(said(lambda: live.recommender(f"rung-{live.certificate.rung_for(None) + 1}").recommend())) == 1


# Refitting


def test_newer_rows_add_to_the_log_and_count_nothing_twice(news, nightly):
    whole = nightly.recommender()
    older = whole.refit(news[:6000])
    assert len(older.data) == 6000
    for newer in [news[6000:], news[5000:], news, news[5000:].assign(timestamp=news["timestamp"] * 1000)]:
        assert everyones(older.refit(newer)).equals(everyones(whole))


def test_a_bot_stays_out(news, tmp_path):
    times = np.linspace(news["timestamp"].min(), news["timestamp"].max(), 9000).astype(int)
    bot = pd.DataFrame({"user_id": "crawler", "item_id": np.resize(news["item_id"], 9000), "timestamp": times})
    log = pd.concat([news, bot])
    result = nr.Result.load(nr.run(log, requests=200).save(tmp_path / "run"))
    model = nr.Recommender.load(result.recommender().save(tmp_path / "model"))
    before = everyones(model)
    model.observe(bot[-5:])
    for each in [model, model.refit(log), model.refit(log[log["timestamp"] > times[-300]])]:
        assert everyones(each).equals(before)


def test_features_from_the_log_survive_a_refit_with_recent_rows(news, tmp_path):
    log = news.assign(section="topic " + news["item_id"].str[-1])
    result = nr.Result.load(nr.run(log[:6000], features="section", requests=200).save(tmp_path / "run"))
    model = result.recommender("rung-1")
    assert everyones(model.refit(log[6000:])).equals(everyones(model.refit(log)))


def test_the_command_makes_tonights_lists_from_a_newer_export(news, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export = news.rename(columns={"user_id": "Leser", "item_id": "Artikel"})
    export[:7000].to_csv("march.csv", index=False)
    export[6500:].to_csv("april.csv", index=False)
    for command in [
        "run march.csv --columns user=Leser,item=Artikel --requests 300",
        "recommend noverec-run --log april.csv --out lists.csv",
    ]:
        assert CliRunner().invoke(app, command.split()).exit_code == 0
    expected = nr.Result.load("noverec-run").recommender().refit(news).recommend()
    assert pd.read_csv("lists.csv")["item_id"].tolist() == expected["item_id"].tolist()


COUNT_COMPILES = """
import sys, noverec_nb as nr, pandas as pd
from numba.core import dispatcher
model = nr.Recommender.load(sys.argv[1])
compile = dispatcher.Dispatcher.compile
dispatcher.Dispatcher.compile = lambda self, signature: print(self.py_func.__name__) or compile(self, signature)
model.recommend("reader-1"), model.recommend(["reader-2", "nobody"], exclude=["story-0"])
model.observe(pd.DataFrame({"user_id": ["reader-1", "new"], "item_id": ["story-0", "new"], "timestamp": 1_800_000_000}))
model.recommend("reader-1"), model.recommend("new", history=["story-0"])
"""


def test_a_loaded_recommender_has_nothing_left_to_compile(live, tmp_path):
    folder = live.recommender().save(tmp_path / "model")
    done = subprocess.run([sys.executable, "-c", COUNT_COMPILES, folder], capture_output=True, text=True, check=True)
    assert done.stdout.split() == []
