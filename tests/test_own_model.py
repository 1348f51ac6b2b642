"""A user's own model: tuned on its candidates, run as a scorer, applied, saved and configured."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import noverec_nb as nr
from noverec_nb.api.cli import app
from noverec_nb.core.messages import collect_notes
from noverec_nb.data.splits import split_last
from noverec_nb.pipeline.combiners import Blend
from noverec_nb.pipeline.components import Components
from noverec_nb.pipeline.pipeline import Pipeline
from noverec_nb.pipeline.sources import Alone, Candidates
from noverec_nb.rerank.names import RERANKERS, get_reranker
from noverec_nb.scorers.ease import EASE
from noverec_nb.scorers.names import SCORERS
from noverec_nb.scorers.neighbours import ItemKNN
from noverec_nb.scorers.recommend import recommend
from noverec_nb.store import fitted

RULES = nr.Rules(exclude=[5, 6, "gone"], at_most={"brand": 3}, at_least={"is_new": 1}, pin={3: 4})


def noverec(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    assert done.exception is None or isinstance(done.exception, SystemExit), done.exception
    return done


@pytest.fixture(scope="module")
def tables(shop):
    split = split_last(nr.read(*shop), 2)

    def candidates(data):  # Rounding makes ties.
        return recommend(ItemKNN().fit(data), data, 60).to_frame().drop(columns="rank").round({"score": 2})

    return {
        "candidates": candidates(split.train),
        "validation": split.validation.to_frame(),
        "train": split.train.to_frame(),
        "items": shop[1].assign(brand=shop[1]["item_id"] // 10, is_new=shop[1]["item_id"] % 9 == 0),
        "test": split.test.to_frame(),
        "test_candidates": candidates(split.known),
    }


@pytest.fixture(scope="module")
def tuned(tables):
    result = nr.tune(**tables, rules=RULES, budget=0.25, goals="NoveltyPop,ILD,Coverage")
    assert result.verdict == "kept" and result.chosen["diversity"]
    return result


def lists_of(table):
    return table.groupby("user_id")["item_id"].agg(list).to_dict()


def test_the_later_period_is_the_test_and_only_climbs(tables, tuned):
    test = tuned.heldout.query("split == 'test'")
    assert len(test.merge(tables["test"])) == len(test) == len(tables["test"])
    served = tuned.reranker().apply(tables["test_candidates"])
    assert lists_of(served) == lists_of(tuned.scored.query("system == 'tuned'"))
    ndcg = nr.evaluate(served, tables["test"], metrics="NDCG").iloc[0, 0]
    assert ndcg == pytest.approx(tuned.metrics.query("system == 'tuned' and split == 'test'")["NDCG@10"].item())

    other_test = tables["test"].assign(item_id=tables["test"]["item_id"].to_numpy()[::-1])
    other = nr.tune(**tables | {"test": other_test}, rules=RULES, budget=0.25, goals=tuned.goals)
    assert other.trials.equals(tuned.trials) and other.info["ladder"]["rungs"] == tuned.info["ladder"]["rungs"]


@pytest.mark.parametrize(
    ("change", "words"), [({"test": None}, "needs both"), ({"test": "validation"}, "same rows as the validation")]
)
def test_a_later_period_that_is_none_is_refused(tables, change, words):
    with pytest.raises(nr.InputError, match=words):
        nr.tune(**tables | {name: tables.get(other) for name, other in change.items()})


def test_apply_gives_the_tuned_lists_however_it_is_reached(tables, tuned, tmp_path):
    tuned.save(tmp_path / "run")
    loaded = nr.Result.load(tmp_path / "run")
    saved = nr.TunedReranker.load(loaded.reranker().save(tmp_path / "model"))
    assert loaded == tuned
    for reranker in [tuned.reranker(), loaded.reranker(), saved]:
        assert reranker.apply(tables["candidates"].sample(frac=1, random_state=0)).equals(tuned.lists)
    tables["candidates"].to_csv(tmp_path / "night.csv", index=False)
    for folder in ["run", "model"]:
        done = noverec("rerank", tmp_path / "night.csv", "--run", tmp_path / folder, "--out", tmp_path / "out.csv")
        assert done.exit_code == 0 and lists_of(pd.read_csv(tmp_path / "out.csv")) == lists_of(tuned.lists)
    with pytest.raises(nr.InputError, match=r"result\.reranker\(\)"):
        nr.rerank(tables["candidates"], **tuned.chosen)


@pytest.mark.parametrize("spell", [int, str])
def test_one_request_is_its_row_of_the_batch_with_new_users_items_repeats_and_exclusions(tables, tuned, spell):
    rows, rng = tables["candidates"].query("user_id < 'u15'"), np.random.default_rng(0)
    rows = rows.assign(
        user_id=rows["user_id"].str.replace("u10", "new"),
        item_id=np.where(rng.random(len(rows)) < 0.2, 1000 + rng.integers(30, size=len(rows)), rows["item_id"]),
    ).sample(frac=0.9, random_state=0)
    rows["item_id"] = rows["item_id"].map(spell)
    reranker, gone = tuned.reranker(), ["1001", 1002, *range(100, 140)]
    batch = lists_of(reranker.apply(rows, exclude=gone))
    listed = {int(item) for own in batch.values() for item in own}
    assert max(listed) >= 1000 and not listed & {*map(int, gone), 5, 6}

    def one(user):
        own = rows[rows["user_id"] == user]
        return list(map(str, reranker.apply_one(own["item_id"], own["score"], user=user, exclude=gone)))

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(one, [*batch] * 4)) == [list(map(str, own)) for own in batch.values()] * 4


def test_an_excluded_item_that_the_tuning_never_saw_stays_out(tuned):
    reranker, rows = tuned.reranker(), pd.DataFrame({"user_id": 1, "item_id": ["gone", "fresh", 3], "score": [3, 2, 1]})
    assert reranker.apply(rows)["item_id"].tolist() == ["fresh", "3"]
    assert reranker.apply_one(["gone", "fresh", 3]) == ["fresh", 3]
    assert reranker.apply_one([], []) == [3] and reranker.apply_one([5], exclude=[3]) == []


def test_a_newer_items_table_puts_new_items_under_the_limits(tables, tuned):
    new = pd.DataFrame({"item_id": range(1000, 1010), "genres": "G1", "brand": 99, "is_new": True})
    reranker = tuned.reranker()
    assert len(reranker.apply_one([*new["item_id"], 3], exclude=[3])) == 10
    assert len(reranker.refit(items=pd.concat([tables["items"], new])).apply_one(new["item_id"], exclude=[3])) == 3


@pytest.mark.parametrize(("scores", "words"), [([1], "Give one for each"), ([1, np.nan], "NaN"), ("ab", "a number")])
def test_bad_scores_for_one_request_are_named(tuned, scores, words):
    with pytest.raises(nr.InputError, match=words):
        tuned.reranker().apply_one([1, 2], scores)


def test_requests_keep_their_times(tables, tuned):
    own = tables["candidates"].query("user_id == 'u1'")
    twice = pd.concat([own.assign(timestamp=10**6), own[5:].assign(timestamp=10**6 + 1)])
    lists = tuned.reranker().apply(twice).groupby("timestamp")["item_id"].agg(list).tolist()
    assert lists == [tuned.reranker().apply(each)["item_id"].tolist() for each in [own, own[5:]]]


def test_the_explorer_of_a_loaded_tuning_opens_on_its_figures(tuned, tmp_path):
    loaded = nr.Result.load(tuned.save(tmp_path / "run"))
    values = loaded.explore().values
    chosen = tuned.metrics.query("system == 'tuned' and split == 'validation'")
    assert values == pytest.approx(chosen[list(values)].iloc[0].to_dict())


# A scorer as the reference


class Spy:
    fits = []

    def fit(self, data):
        self.fits.append(len(data))
        self.model = ItemKNN().fit(data)
        return self

    def score(self, histories):
        return self.model.score(histories)


class ByUser(Spy):
    def fit(self, data):
        self.table = ItemKNN().fit(data).score(data.histories())
        return self

    def score(self, histories):
        return self.table[histories.users]


def test_a_model_is_the_reference_and_is_refitted_before_each_window(shop, tmp_path):
    Spy.fits.clear()
    result = nr.run(*shop, model=Spy())
    assert Spy.fits == sorted(set(Spy.fits)) and len(Spy.fits) == 6
    assert set(result.metrics["system"]) == {"discovery", "accurate", "popular", "trending", "also-chosen", "itemknn"}
    by_system = result.lists.groupby("system")["item_id"].agg(list)
    assert by_system["accurate"] == by_system["itemknn"]

    loaded = nr.Result.load(result.save(tmp_path / "run"))
    for again in [lambda: loaded.recommender("discovery"), lambda: nr.run(*shop, **loaded.info["options"])]:
        with pytest.raises(nr.InputError, match="(?i)pass it again"):
            again()
    refused = noverec("run", "--config", tmp_path / "run" / "config.toml", "--out", tmp_path / "again")
    assert refused.exit_code == 2 and "`data` was a table in memory" in refused.stderr
    assert 'model = "<an object of the class Spy>"' in loaded.config

    recommender = loaded.recommender("discovery", parts={"model": Spy()})
    with pytest.raises(nr.InputError, match="model was given as an object"):
        nr.Recommender.load(recommender.save(tmp_path / "model"))
    again = nr.Recommender.load(tmp_path / "model", parts={"model": Spy()})
    assert again.recommend(history=[1, 2]).equals(result.recommender("discovery").recommend(history=[1, 2]))


def test_a_model_that_indexes_by_user_is_refused_just_where_it_would_be_wrong(shop):
    with pytest.raises(nr.InputError, match="the last user's scores"):
        nr.run(*shop, model=ByUser())
    recommender = nr.run(*shop, model=ByUser(), split="last").recommender("accurate")
    assert len(recommender.recommend("u1")) == 10
    with pytest.raises(nr.InputError, match="the last user's scores"):
        recommender.recommend(history=[1, 2])


# Saving


@pytest.fixture(scope="module")
def small(shop):
    return nr.read(shop[0].query("user_id < 'u14'"), shop[1])


def forbid_fitting(monkeypatch):
    def refuse(*arguments):
        raise AssertionError("fitted again")

    monkeypatch.setattr("noverec_nb.pipeline.components.fit_all", refuse)
    monkeypatch.setattr("noverec_nb.core.interfaces.Reranker.fit", refuse)


@pytest.mark.parametrize("name", SCORERS)
def test_every_named_scorer_loads_without_a_fit(small, name, tmp_path, monkeypatch):
    parts = Components.of({name: name, "popularity": "popularity"})
    recommender = nr.Recommender.of(Pipeline(Alone(name, 20), Blend({name: 1}), components=parts), small)
    recommender.save(tmp_path / "model")
    forbid_fitting(monkeypatch)
    assert nr.Recommender.load(tmp_path / "model").recommend(k=5).equals(recommender.recommend(k=5))


@pytest.mark.parametrize("name", [name for name in RERANKERS if "all users" not in get_reranker(name).needs])
def test_every_named_reranker_loads_without_a_fit_and_takes_new_ids(small, name, tmp_path, monkeypatch):
    pipeline = Pipeline(Candidates(), Blend({"score": 1})).turned(method=name, diversity=0.5)
    reranker = nr.TunedReranker.of(replace(pipeline, components=Components.of({}, {name: name})), small)
    reranker.save(tmp_path / "model")
    ids = [*range(0, 400, 20), 1000, 1001]
    rows = pd.DataFrame({"user_id": ["u1", "new"]}).merge(pd.DataFrame({"item_id": ids, "score": ids}), how="cross")
    expected = reranker.apply(rows)
    assert not expected.duplicated(["user_id", "item_id"]).any() and len(expected) == 20
    forbid_fitting(monkeypatch)
    assert nr.TunedReranker.load(tmp_path / "model").apply(rows).equals(expected)


def test_a_loaded_recommender_is_the_saved_one(shop_run, tmp_path, monkeypatch):
    recommender = shop_run.recommender()
    folder = recommender.save(tmp_path / "model")
    forbid_fitting(monkeypatch)
    loaded = nr.Recommender.load(folder)
    for options in [{}, {"users": "u7"}, {"users": ["u7", "u2", "u7"]}, {"users": ["u7", "nobody"]}, {"history": [3]}]:
        for more in [{}, {"visit": "same"}, {"k": 3}, {"explain": True}, {"exclude": range(200)}]:
            assert loaded.recommend(**options, **more).equals(recommender.recommend(**options, **more))
    assert {path.suffix for path in folder.iterdir()} == {".json", ".npz"}
    with pytest.raises(nr.InputError, match="holds a Recommender"):
        nr.TunedReranker.load(folder)


@pytest.mark.parametrize("fault", ["another release", "cut"])
def test_a_fit_that_cannot_be_read_is_made_again(shop_run, tmp_path, monkeypatch, fault):
    recommender = shop_run.recommender()
    path = recommender.save(tmp_path / "model") / "noverec-fitted.npz"
    if fault == "cut":
        path.write_bytes(path.read_bytes()[:-5000])
    else:
        monkeypatch.setattr(fitted, "_version", lambda kind: "other")
    with collect_notes() as notes:
        assert nr.Recommender.load(path.parent).recommend().equals(recommender.recommend())
    assert "fitted again" in notes[-1]


def test_a_damaged_or_newer_model_is_refused(tuned, tmp_path):
    folder = tuned.reranker().save(tmp_path / "model")
    (folder / "data.json").write_text("{}")
    with pytest.raises(nr.InputError, match="damaged"):
        nr.TunedReranker.load(folder)
    (folder / "model.json").write_text((folder / "model.json").read_text().replace('"format": 2', '"format": 3'))
    with pytest.raises(nr.InputError, match="format 3"):
        nr.TunedReranker.load(folder)


def test_only_the_packages_own_models_are_made_on_loading():
    for name in ["subprocess.Popen", "noverec_nb.store.fitted.TemporaryDirectory", "noverec_nb.core.ids.Lookup"]:
        with pytest.raises(TypeError, match="not one of"):
            fitted._put_together({"class": name, "version": 1, "names": [], "values": []}, {}, {})


def test_the_command_fits_once_for_a_run(shop_run, tmp_path, monkeypatch):
    shop_run.save(folder := tmp_path / "run")
    fits, fit = [], EASE.fit
    monkeypatch.setattr(EASE, "fit", lambda self, data: fits.append(1) or fit(self, data))
    systems = ["itemknn", "discovery", "itemknn", "discovery", "accurate"]
    said = [noverec("recommend", folder, "--user", "u1", "--system", system).stdout for system in systems]
    assert len(fits) == 1 and said[:2] == said[2:4] and said[1].count("\n") == 11
    assert nr.Result.load(folder) == shop_run
    shop_run.save(folder)
    assert not (folder / "noverec-fitted.npz").exists()


def test_similar_items_by_hand():
    log = pd.DataFrame({"user_id": [1, 1, 1, 2, 2], "item_id": list("abcab")})
    data = nr.read(log, pd.DataFrame({"item_id": list("abcde"), "genres": ["X", "Y", "X|Y", "X", "Z"]}))
    parts = Components.of({"popularity": "popularity"})
    recommender = nr.Recommender.of(Pipeline(Alone("popularity", 5), Blend({"popularity": 1}), components=parts), data)
    alike = recommender.similar("a").set_index("item_id")["score"].to_dict()
    assert list(alike) == list("dcb")
    assert alike == pytest.approx({"d": 1 / 2, "c": (1 / np.sqrt(7 * 6) + np.sqrt(0.5)) / 2, "b": 2 / 7 / 2})
    with pytest.raises(nr.InputError, match="has no item 'q'"):
        recommender.similar("q")


# Config files


def test_a_runs_config_and_options_repeat_it_and_a_flag_wins(shop, tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    shop[0].rename(columns={"user_id": "Kunde"}).to_csv("in/log.csv", index=False)
    tables["items"].to_csv("in/items.csv", index=False)
    Path("in/gone.txt").write_text("5\n6\n")
    Path("in/mine.toml").write_text(
        '\ufeffdata = "log.csv"\r\nitems = "items.csv"\ncolumns = "user=Kunde"\nk = 4\nmin-user = 7\nbudget = 0.5\n'
        'signals = ["rp3beta"]\ngoals = "ILD"\n'
        '[rules]\nexclude = "gone.txt"\nat_most = { brand = 2 }\npin = { 3 = 1 }\n',
        encoding="utf-8",
    )
    assert noverec("run", "--config", "in/mine.toml", "--budget", 0.05, "--out", "first").exit_code == 0
    first = nr.Result.load("first")
    options = first.info["options"]
    assert (options["k"], options["budget"], options["rules"]["exclude"]) == (4, 0.05, [5, 6])
    assert noverec("run", "--config", "first/config.toml", "--out", "second").exit_code == 0
    assert nr.Result.load("second") == first
    assert nr.run("in/log.csv", "in/items.csv", columns="user=Kunde", **options) == first


def test_a_tunings_config_and_options_repeat_it(tables, tuned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert nr.tune(**tables, **tuned.info["options"]) == tuned
    Path("mine.toml").write_text(tuned.config)
    flags = []
    for name, table in tables.items():
        table.to_parquet(f"{name}.parquet")
        flags += [f"--{name.replace('_', '-')}", f"{name}.parquet"][name == "candidates" :]
    assert noverec("tune", *flags, "--config", "mine.toml", "--save", "first").exit_code == 0
    assert noverec("tune", "--config", "first/config.toml", "--save", "second").exit_code == 0
    assert nr.Result.load("second") == nr.Result.load("first")
    assert nr.Result.load("first").lists.equals(tuned.lists)


def test_the_config_of_a_part_of_a_file_does_not_name_the_file():
    data = nr.load("movielens-small")
    assert data.origin["data"] == "movielens-small" and data.take(data.users < 50).origin is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("budgte = 0.1", "sets `budgte`"),
        ("budget = 5%", "not valid TOML"),
        ('k = "ten"', "`k` is 'ten'"),
        ("goals = 3", "`goals` is 3"),
        ("data = 3", "`data` is 3"),
        ("[rules]\nat_most = { brand = 2 }", "names the column 'brand'"),
    ],
)
def test_a_bad_config_gets_one_message(tmp_path, text, words):
    (tmp_path / "mine.toml").write_text(text)
    done = noverec("run", "--config", tmp_path / "mine.toml", "--out", tmp_path / "run")
    assert done.exit_code == 2 and words in done.stderr and not (tmp_path / "run").exists()


def test_the_version_is_printed():
    settings = (Path(__file__).parents[1] / "settings.ini").read_text()
    assert noverec("--version").stdout.replace("noverec", "version =").strip() in settings.splitlines()


@pytest.mark.parametrize("missing", [None, float("nan"), pd.NA, pd.NaT])
@pytest.mark.parametrize("names", [{}, {"u1": "None", "u2": "nan", "u3": "<NA>", "u4": "NaT"}], ids=["plain", "alike"])
def test_a_missing_user_id_is_a_guest(shop, shop_run, missing, names):
    log, items = shop
    recommender = shop_run.recommender("itemknn").refit(log.replace({"user_id": names}), items)
    stranger = recommender.recommend(["nobody"], explain=True)
    lists = recommender.recommend(["u7", missing, missing], explain=True)
    guest = lists[lists["user_id"].isna()]
    assert len(lists) == 20 and lists["user_id"][0] == "u7"
    assert guest["item_id"].tolist() == stranger["item_id"].tolist() and (guest["because"] == "").all()
