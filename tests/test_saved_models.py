"""What a saved model holds, and that whatever an earlier release stored still opens and serves the same lists."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from outcomes import made_log

import noverec_nb as nr
from noverec_nb.core.messages import collect_notes
from noverec_nb.data.splits import split_last
from noverec_nb.rerank.names import RERANKERS, get_reranker
from noverec_nb.scorers.ease import EASE
from noverec_nb.scorers.names import SCORERS, get_scorer
from noverec_nb.scorers.neighbours import ItemKNN
from noverec_nb.scorers.recommend import recommend
from noverec_nb.scorers.svd import SVD
from noverec_nb.scorers.trending import Counter
from noverec_nb.store.fitted import state_of

LAYOUTS = Path(__file__).with_name("layouts.json")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Runs less their reports and figures, saved models, and the lists that they served. Commit 5a245b6 wrote all."""
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).with_name("format-2.zip"), folder)
    return folder


def assert_same_places(lists, expected):
    columns = ["user_id", "item_id", "rank"]
    assert lists[columns].astype(str).to_numpy().tolist() == expected[columns].astype(str).to_numpy().tolist()


@pytest.mark.parametrize("name", ["run", "tuning"])
def test_a_folder_of_format_2_opens_whole_and_is_not_changed(released, name, tmp_path):
    folder = released / name
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result, written = nr.Result.load(folder), json.loads((folder / "run.json").read_text())
    for table in written["columns"]:
        stored = pd.read_csv(folder / f"{table}.csv", float_precision="round_trip")
        assert result.tables()[table].astype(str).equals(stored.astype(result.tables()[table].dtypes).astype(str))
    assert written["format"] == 2 and (result.notes, result.verdict) == (written["notes"], "kept")
    assert result.certificate.rung == written["ladder"]["chosen"] and result.certificate.conditions is None
    assert result.info["examples"][0]["after"] == written["examples"][0]["after"]
    assert nr.Result.load(result.save(tmp_path / "again")) == result
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert len(result.explore().items) == 5


def test_a_run_of_format_2_serves_the_lists_that_it_served(released):
    result, served = nr.Result.load(released / "run"), pd.read_csv(released / "served.csv")
    for system, expected in served.groupby("system"):
        model = result.recommender(None if system == "default" else system)
        assert_same_places(model.recommend(expected["user_id"].unique()), expected)
    assert_same_places(result.recommender().recommend(history=[5, 9, 40]), pd.read_csv(released / "history.csv"))


def test_a_recommender_of_format_1_serves_the_lists_that_it_served(released, tmp_path):
    expected = pd.read_csv(released / "served.csv").query("system == 'default'")
    model = nr.Recommender.load(released / "recommender")
    for each in [model, nr.Recommender.load(model.save(tmp_path / "again"))]:
        assert_same_places(each.recommend(expected["user_id"].unique()), expected)
        assert_same_places(each.recommend(history=[5, 9, 40]), pd.read_csv(released / "history.csv"))


def test_a_reranker_of_the_last_release_takes_all_its_candidates_as_it_did(released, tmp_path):
    saved = nr.TunedReranker.load(released / "reranker")
    for reranker in [
        saved,
        nr.Result.load(released / "tuning").reranker(),
        nr.TunedReranker.load(saved.save(tmp_path / "again")),
    ]:
        assert_same_places(reranker.apply(released / "candidates.csv"), pd.read_csv(released / "reranked.csv"))


@pytest.mark.parametrize("manifest", ["model.json", "run.json"])
def test_an_edit_of_the_settings_is_noticed(blend_run, tmp_path, manifest):
    thing = blend_run if manifest == "run.json" else blend_run.recommender("trending")
    thing.save(folder := tmp_path / "folder")
    text = (folder / manifest).read_text()
    (folder / manifest).write_text(json.dumps(json.loads(text)))  # Laying it out otherwise does no harm.
    type(thing).load(folder)
    for edited in [text.replace('"novelty": 0.0', '"novelty": 9.0'), text.replace('"sha256"', '"sha"')]:
        (folder / manifest).write_text(edited)
        with pytest.raises(nr.InputError, match=f"{manifest} is not as it was written"):
            type(thing).load(folder)


def test_only_a_component_of_another_version_is_fitted_again(blend_run, tmp_path, monkeypatch):
    model = blend_run.recommender()
    model.save(tmp_path / "model")
    fits = []
    for kind in [EASE, SVD]:
        monkeypatch.setattr(kind, "fit", lambda self, data, fit=kind.fit: fits.append(type(self)) or fit(self, data))
    monkeypatch.setattr(SVD, "version", 2, raising=False)
    with collect_notes() as notes:
        loaded = nr.Recommender.load(tmp_path / "model")
    assert fits == [SVD] and "fitted again" in notes[0] and loaded.recommend(k=3).equals(model.recommend(k=3))


def classes_in(layout):
    """Each class of a layout, with its version and its attributes."""
    if isinstance(layout, dict) and "class" in layout:
        yield layout["class"].removeprefix("noverec_nb."), f"{layout['version']}: {' '.join(layout.get('names', []))}"
    for part in layout.values() if isinstance(layout, dict) else layout if isinstance(layout, list) else []:
        yield from classes_in(part)


def test_a_component_whose_layout_changed_has_a_new_version(shop):
    data = nr.read(shop[0].query("user_id < 'u14'"), shop[1])
    fitted = [scorer.fit(data) for scorer in map(get_scorer, SCORERS) if not isinstance(scorer, Counter)]
    fitted += [get_reranker(name).fit(data) for name in RERANKERS]
    found = dict(pair for each in fitted for pair in classes_in(json.loads(state_of(each, data)["layout"].item())))
    known = json.loads(LAYOUTS.read_text())
    same_version = [
        name for name in found.keys() & known.keys() if found[name].split(":")[0] == known[name].split(":")[0]
    ]
    assert not [name for name in same_version if found[name] != known[name]], "raise the `version` of these classes"
    assert found == known, f"write this into {LAYOUTS.name}: {json.dumps(found, indent=1, sort_keys=True)}"


@pytest.fixture(scope="module", params=[True, False], ids=["genres", "no features"])
def tuning(request):
    log, items = made_log(300, by_taste=0.6, fashions=4)
    split = split_last(nr.read(log, items if request.param else None), 4, validation=False)
    candidates = recommend(ItemKNN().fit(split.train), split.train, 50).to_frame()
    result = nr.tune(candidates, split.test, split.train, budget=0.3, goals="NoveltyPop,ILD")
    assert result.chosen["diversity"] and result.verdict == "kept"
    return result, candidates, split.train.events, items


def test_a_reranker_that_reads_no_history_is_saved_without_users(tuning, tmp_path):
    result, candidates, _, _ = tuning
    folder = result.reranker().save(tmp_path / "model")
    assert not any(b"user-" in path.read_bytes() for path in folder.iterdir())
    with np.load(folder / "data.npz") as arrays:
        assert not len(arrays.get("timestamps", ())) and (result.data.features is None or not len(arrays["users"]))
    loaded = nr.TunedReranker.load(folder)
    assert loaded.apply(candidates).equals(result.lists)
    assert nr.TunedReranker.load(loaded.save(tmp_path / "again")).apply(candidates).equals(result.lists)


def test_it_takes_a_new_table_or_a_whole_log_but_not_later_rows_alone(tuning, tmp_path):
    result, candidates, log, items = tuning
    whole = result.reranker()
    loaded = nr.TunedReranker.load(whole.save(tmp_path / "model"))
    table = items.assign(genres=items["genres"].str[:2])[::-1]
    later = log[log["timestamp"] > log["timestamp"].median()]
    longer = pd.concat([log, later.assign(user_id=later["user_id"] + " again", timestamp=later["timestamp"] + 10**8)])
    for newer in [{"items": table}, {"data": longer}]:
        lists = loaded.refit(**newer).apply(candidates)
        assert lists.equals(whole.refit(**newer).apply(candidates)) and not lists.equals(result.lists)
    with pytest.raises(nr.InputError, match="Pass the whole log"):
        loaded.refit(later)
    assert whole.refit(later).apply(candidates).equals(result.lists)
