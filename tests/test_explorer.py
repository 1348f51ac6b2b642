"""The explorer's object, and settings that are picked by hand."""

import numpy as np
import pytest
from outcomes import made_log

import noverec_nb as nr


@pytest.fixture(scope="module")
def opened(blend_run):
    return blend_run.explore()


@pytest.fixture
def explorer(opened):
    yield opened
    opened.reset()


def screen(explorer):
    status, numbers, side_by_side, *_ = explorer.widget.children
    return status.value + numbers.value + side_by_side.children[1].children[1].value


def test_it_opens_on_the_tested_setting_and_shows_the_history(explorer, blend_run):
    assert explorer.code == "recommender = result.recommender()" and "no guarantee" not in screen(explorer)
    assert explorer.items == blend_run.recommender().recommend([explorer.user.value])["item_id"].tolist()
    own = blend_run.data.to_frame().query("user_id == @explorer.user.value").nlargest(5, "timestamp")
    history = "; ".join(f"Thing {item // 2}" for item in own["item_id"])
    assert history in screen(explorer).partition("From their history")[2]


def test_it_says_what_the_test_showed_of_the_rung_that_it_starts_from(blend_run):
    rungs = blend_run.frontier.query("split == 'test'").set_index("system")[["NDCG@10", "Recall@10"]]
    ndcg, recall = rungs.loc["rung-2"] / rungs.loc["rung-0"] - 1
    passed, above = (blend_run.explore(f"rung-{rung}") for rung in [2, blend_run.certificate.rung + 1])
    assert passed.code == "recommender = result.recommender('rung-2')"
    assert f"On test, rung 2 had accuracy {ndcg:+z.1%} and recall {recall:+z.1%}, and is shown" in screen(passed)
    assert "does not cover it" in screen(above) and "within the budget" not in screen(above)


def test_its_model_and_its_code_give_the_same_lists_also_once_saved(explorer, blend_run, tmp_path, caplog):
    explorer.knobs["novelty"].value = 1
    explorer.weights["svd"].value = 0
    exec(explorer.code, names := {"result": nr.Result.load(blend_run.save(tmp_path / "run"))})
    assert "no guarantee" in screen(explorer) and "picked by hand" in caplog.text
    expected = names["recommender"].recommend()
    assert explorer.recommender().recommend().equals(expected)
    assert nr.Recommender.load(explorer.recommender().save(tmp_path / "model")).recommend().equals(expected)
    assert not expected.equals(blend_run.recommender().recommend())


def test_with_every_weight_at_0_there_is_no_list(explorer):
    for slider in explorer.weights.values():
        slider.value = 0
    assert explorer.items == [] and "<li>" not in screen(explorer) and "Every weight is 0" in screen(explorer)
    with pytest.raises(nr.InputError, match="Every weight is 0"):
        explorer.recommender()


def test_a_slider_that_would_do_nothing_is_left_out():
    class Flat:
        def fit(self, data):
            return self

        def score(self, histories):
            return np.ones((len(histories.lengths), histories.n_items), np.float32)

    explorer = nr.run(*made_log(400, by_taste=0.6, fashions=4), signals={"flat": Flat()}).explore()
    assert "flat" not in explorer.weights and "itemknn" in explorer.weights
    for slider in explorer.weights.values():
        slider.value = 0
    assert explorer.items == []  # What is left is a weight on a signal that says nothing.


def test_a_list_of_one_has_no_slider_for_diversity(shop_tuning):
    explorer = nr.tune(*shop_tuning[1:], k=1).explore()
    assert "diversity" not in explorer.knobs and "novelty" in explorer.knobs


def test_a_tunings_explorer_gives_a_reranker(shop_tuning):
    tuning, candidates = shop_tuning[:2]
    explorer = tuning.explore()
    explorer.knobs["rarity"].value = 0.5
    exec(explorer.code, names := {"result": tuning})
    own = candidates[candidates["user_id"] == explorer.user.value]
    assert not explorer.weights and explorer.items != tuning.reranker().apply(own)["item_id"].tolist()
    for reranker in [names["reranker"], explorer.reranker()]:
        assert reranker.apply_one(own["item_id"], own["score"]) == explorer.items
    with pytest.raises(nr.InputError, match="no model of its own"):
        explorer.recommender()


@pytest.mark.parametrize(
    "setting, words",
    [
        ({"novlety": 1}, "Choose one of: system, tail, novelty"),
        ({"diversity": 2}, "from 0 to 1"),
        ({"rarity": float("nan")}, "0 or more"),
        ({"weights": {"magic": 1}}, "Choose one of: itemknn"),
        ({"weights": [1]}, "a weight for each signal"),
        ({"system": "popular", "diversity": 0.5}, "no re-ranker"),
    ],
)
def test_a_bad_setting_is_named(blend_run, setting, words):
    with pytest.raises(nr.InputError, match=words):
        blend_run.recommender(setting)
