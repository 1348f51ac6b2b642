"""Every metric in the name table keeps to its range and its contract, on small and awkward inputs."""

from dataclasses import fields, replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import pdist

import noverec_nb as nr
from noverec_nb._book.examples import example
from noverec_nb.core.lists import Lists
from noverec_nb.core.messages import InputError, collect_notes
from noverec_nb.data.assemble import assemble, item_table
from noverec_nb.metrics.fairness import GROUPS, ProviderDisparity, user_groups
from noverec_nb.metrics.genres import genre_flags
from noverec_nb.metrics.names import METRICS, get_metrics
from noverec_nb.metrics.surprise import TemporalDiversity, Unexpectedness, unexpected

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
USERS, ITEMS = 12, 15
RANGES = {
    "TailHits": (0, 10),  # The others run from 0 to 1.
    "SmallProviderHits": (0, 6),
    "Value": (0, 6 * 3),
    "ListedValue": (0, 3),
    "EFD": (0, np.log2(USERS * ITEMS)),
    "EIP": (0, np.log2(USERS)),
    "AlphaNDCG": (0, 1 / (1 - 1 / np.e)),  # The greedy ideal is at least 1 - 1/e of the best.
    "AggregateDiversity": (0, ITEMS),
    "Entropy": (0, np.log2(ITEMS)),
    "Miscalibration": (0, np.log2(100)),
    "ARP": (0, USERS),
    "DeltaGAP": (-1, USERS),
    "PopularityRank": (0, ITEMS + 1),
    "ARHR": (0, 1 + np.log(6)),
}
CHOICES = {
    "discount": ["none", "log", "exp", "reciprocal"],
    "relevance": ["none", "binary"],
    "threshold": [None, 4],
    "gain": ["binary", "graded"],
    "distance": ["cosine", "jaccard"],
    "alpha": [0, 0.5, 1],
    "profile": ["none", "binary", "graded"],
    "genres": ["all", "relevant"],
    "weights": ["none", "rating", "recency"],
    "group": ["all", *GROUPS],
}


def random_lists(random, data):
    """User 0's list is empty, user 1's has one item and user 2's is full."""
    lengths = np.concatenate([[0, 1, 6], random.integers(0, 7, USERS - 3)])
    items = random.permuted(np.tile(np.arange(ITEMS, dtype=np.int32), (USERS, 1)), axis=1)[:, :6]
    items = np.where(np.arange(6) < lengths[:, None], items, np.int32(-1))
    return Lists(np.arange(USERS), items, np.where(items >= 0, 1.0, np.nan), data.user_ids, data.item_ids)


def world(seed):
    """Lists, train and test. User 2 and item 0 are cold, user 3 has no held-out item, and item 1 has no genre."""
    random = np.random.default_rng(seed)
    genres = ["|".join(random.choice(list("WXYZ"), random.integers(1, 4), replace=False)) for _ in range(ITEMS)]
    genres[1] = ""
    users, items = np.divmod(np.arange(USERS * ITEMS), ITEMS)
    ratings, times = random.integers(1, 6, (2, len(users)))
    log = pd.DataFrame({"user_id": users, "item_id": items, "rating": ratings, "timestamp": times})
    data = assemble(log, item_table(pd.DataFrame({"item_id": range(ITEMS), "genres": genres})))
    columns = pd.DataFrame({"price": np.arange(ITEMS) % 4, "maker": np.arange(ITEMS) // 2})
    data = replace(data, attributes=columns, meaning=replace(data.meaning, value="price", providers="maker"))
    draw = random.random(len(data))
    train = data.take((draw < random.uniform(0.05, 0.6)) & (data.users != 2) & (data.items != 0))
    return random_lists(random, data), train, data.take((draw > random.uniform(0.6, 0.95)) & (data.users != 3))


WORLDS = [world(seed) for seed in range(12)]


def configured(name, seed):
    """The metric with the inputs that it needs: for seed 0 under its defaults, and otherwise with random options."""
    random, metric = np.random.default_rng(seed), get_metrics(name)[0]
    known = {option.name for option in fields(metric)}
    options = {option: values[random.integers(len(values))] for option, values in CHOICES.items() if seed}
    if "background" in known and seed % 3 == 1:
        options["relevance"] = ["background", "graded"][seed % 2]
    options |= {"k": [10, 1, 3, 6][seed % 4], "earlier": [random_lists(random, WORLDS[0][1]) for _ in range(2)]}
    options["providers"] = {item: "AB"[item % 2] + "|C" * (item % 3 == 0) for item in range(2, ITEMS)}
    return replace(metric, **{option: value for option, value in options.items() if option in known})


def assert_in_range(metric, values):
    low, high = RANGES.get(metric.name, (0, 1))
    assert not np.any((values < low - 1e-9) | (values > high + 1e-9)), (metric.label, values)


@pytest.mark.parametrize("name", METRICS)
def test_values_stay_in_range_and_ignore_the_order_of_users(name):
    defined = 0
    for seed, (lists, train, test) in enumerate(WORLDS):
        metric, test = configured(name, seed), train if name == "RepeatNDCG" else test  # It needs targets seen before.
        values = metric(lists, train, test)
        assert np.shape(values) in [(), (USERS,)]
        assert_in_range(metric, values)
        backwards = metric(lists.of_users(lists.users[::-1]), train, test)
        np.testing.assert_allclose(np.flip(backwards), values, atol=1e-12, err_msg=metric.label)
        defined += not np.isnan(values).all()
    assert defined > len(WORLDS) / 3


@pytest.mark.parametrize("name", METRICS)
def test_empty_inputs_are_survived(name):
    lists, train, test = WORLDS[0]
    nothing = train.take(np.arange(0))
    for seed in range(4):
        metric = configured(name, seed)
        assert_in_range(metric, metric(lists, nothing, nothing))
        assert np.shape(metric(lists.of_users(np.arange(0)), train, test)) in [(), (0,)]
        values = metric(replace(lists, items=np.full_like(lists.items, -1)), train, test)
        assert np.all(np.isnan(values) | (values == 0)), metric.label


@pytest.mark.parametrize("name", METRICS)
def test_a_metric_reads_only_what_it_needs(name):
    for seed, (lists, train, test) in enumerate(WORLDS[:5]):
        metric = configured(name, seed)
        lean = train if "train" in metric.needs else train.take(np.flatnonzero(train.ratings == 5)[:1])
        lean = lean if metric.needs & {"features", "distance"} else replace(lean, features=None)
        values = metric(lists, lean, test if "test" in metric.needs else None)
        np.testing.assert_allclose(values, metric(lists, train, test), err_msg=metric.label)


def test_an_empty_list_is_a_miss_or_undefined():
    lists, train, test = example("")
    for metric in get_metrics("NDCG,NDCG:gain=graded,Recall,AlphaNDCG,ERR-IA,NDCG-IA,SRecall"):
        assert metric(lists, train, test) == 0, metric.label
    for metric in get_metrics("EPC,EILD,EPD,ILD,BinomDiv,CPR,Calibration,Serendipity,ARP,Gini,Entropy,DeltaGAP"):
        assert np.isnan(metric(lists, train, test)), metric.label


def test_lower_is_better_for_these_alone():
    lower = {metric.name for metric in get_metrics(METRICS) if metric.better < 0}
    assert lower == {
        "ILS",
        "Gini",
        "Miscalibration",
        "ARP",
        "DeltaGAP",
        "GroupGap",
        "ProviderGini",
        "ProviderDisparity",
    }


@pytest.mark.parametrize(
    "name", ["AlphaNDCG", "ERR-IA", "NDCG-IA:gain=graded", "SRecall", "BinomDiv", "CPR", "Calibration"]
)
def test_unused_genres_and_small_blocks_change_nothing(name):
    lists, train, test = WORLDS[1]
    wide = replace(train, features=sparse.hstack([train.features, sparse.csr_array((ITEMS, 200_000))], format="csr"))
    metric = get_metrics(name)[0]
    np.testing.assert_allclose(metric(lists, wide, test), metric(lists, train, test), atol=1e-12)


def test_unexpected_items_are_those_outside_the_popularity_list():
    for lists, train, _ in WORLDS:
        train = replace(train, listed=np.arange(ITEMS) != 5)
        flags = unexpected(lists, train, k=4)
        for user, place in zip(*np.nonzero(lists.items >= 0), strict=True):
            lacked = set(range(ITEMS)) - {5, *train.items[train.users == user]}
            expected = sorted(lacked, key=lambda item: (-train.popularity[item], item))[:4]
            assert flags[user, place] == (lists.items[user, place] not in expected)


def test_groups_are_a_fifth_three_fifths_and_a_fifth():
    log = pd.DataFrame([(user, item) for user in range(11) for item in range(user + 1)], columns=["user_id", "item_id"])
    data = assemble(log)
    # The head is items 0 to 2, so a longer history is more niche. Users 1 and 2 have nothing else.
    assert user_groups(data.take(data.users > 0)).tolist() == [-1, 2, 2, 1, 1, 1, 1, 1, 1, 0, 0]


def test_lists_and_providers_by_file_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "may.csv").write_text("user_id,item_id,rank\nann,d,4\nann,a,1\nann,b,2\nann,c,3\nzed,a,1\n")
    (tmp_path / "june.csv").write_text("user_id,item_id,score\nann,a,0.1\nann,new,0.9\nann,e,0.8\nann,q,0.7\n")
    (tmp_path / "labels.csv").write_text("item_id,label\na,One\nb,One\nb,Two\nunknown,Three\n")
    lists, train, _ = example("abd", "abd")
    with collect_notes() as notes:
        expected = {
            "TemporalNovelty:earlier=may.csv+june.csv": [1 / 3, np.nan],
            "TemporalDiversity:earlier=may.csv+june.csv": [1, np.nan],
            "Unexpectedness:expected=may.csv": [1 / 3, np.nan],
            "ProviderGini:providers=labels.csv:discount=none": 1.5 / 2 - 0.5 / 2,
        }
        for metric, values in zip(get_metrics(expected, k=3), expected.values(), strict=True):
            np.testing.assert_allclose(metric(lists, train), values, err_msg=metric.label)
    assert "Provider exposure leaves out 1 listed item without a provider." in notes
    assert "1 user had no list in `earlier`." in notes


def test_other_lists_match_ids_of_another_type():
    lists, train, _ = WORLDS[0]
    as_text = lists.to_frame().astype({"user_id": str, "item_id": str})
    assert np.nansum(TemporalDiversity(earlier=as_text)(lists, train)) == 0
    assert TemporalDiversity(earlier=as_text)(lists, train)[2] == 0


def test_counts_are_not_taken_for_grades():
    lists, train, test = example()
    plays = replace(test, ratings=test.ratings * 1000)
    with collect_notes() as notes:
        assert get_metrics("ERR-IA")[0](lists, train, plays) == get_metrics("ERR-IA:gain=binary")[0](lists, train, test)
    assert "counts" in notes[0]
    with pytest.raises(InputError, match="is a count"):
        get_metrics("NDCG:gain=graded")[0](lists, train, plays)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("EPC:discount=linear", "Choose one of"),
        ("EPC:relevance=graded:top=3", "a rating of 5"),
        ("NDCG:threshold=high", "Pass a rating"),
        ("CPR:alpha=2", "from 0 to 1"),
        ("SRecall:relevance=background", "none, binary"),
        ("Calibration:weights=recency", "needs timestamps"),
        ("ETD", "lists shown before"),
        ("ETD:earlier=nowhere.csv", "does not exist"),
        ("ProviderGini", "who supplies an item"),
        ("GroupGap:metric=Coverage", "no value for each user"),
    ],
)
def test_bad_options_say_what_to_do(spec, message):
    with pytest.raises(InputError, match=message):
        get_metrics(spec)[0](*example())


def test_bad_inputs_say_what_to_do():
    lists, train, _ = example()
    for features, message in [(None, "no genres"), (-train.features, "negative values")]:
        with pytest.raises(InputError, match=message):
            genre_flags(replace(train, features=features))
    with pytest.raises(InputError, match="none of the items"):
        ProviderDisparity(providers={"zzz": "One"})(lists, train)
    with pytest.raises(InputError, match="who has no item"):
        ProviderDisparity(providers={"a": "One"}, target={"Two": 1})(lists, train)
    with pytest.raises(InputError, match="Two different metrics"):
        get_metrics(["Unexpectedness", Unexpectedness(expected=lists)])


@pytest.mark.parametrize("density", [0.3, 1])
def test_long_lists_have_the_ild_of_their_pairs(density):
    rng = np.random.default_rng(0)
    features = sparse.random_array((200, 12), density=density, format="csr", rng=0)
    train = nr.read(pd.DataFrame({"user_id": 0, "item_id": range(200)}), features)
    items = np.array([rng.permutation(200)[:60] for _ in range(3)], np.int32)
    items[1, 40:] = items[2, 1:] = -1
    lists = nr.Lists(np.zeros(3, int), items, np.zeros(items.shape), train.user_ids, train.item_ids)
    vectors = [features[row[row >= 0]].toarray() for row in items[:2]]
    expected = [pdist(each[each.any(axis=1)], "cosine").mean() for each in vectors]
    np.testing.assert_allclose(get_metrics("ILD", 60)[0](lists, train), [*expected, np.nan])


def test_distances_are_the_same_beyond_the_table_of_products(monkeypatch):
    lists, train, test = WORLDS[1]
    train = replace(train, features=2 * train.features)  # Flags would need no table.
    metrics = get_metrics("ILD,ILD:distance=jaccard,EILD:discount=log:relevance=background")
    from_table = [metric(lists, train, test) for metric in metrics]
    monkeypatch.setattr("noverec_nb.core.similarity.TABLE_ROWS", 2)
    np.testing.assert_allclose([metric(lists, replace(train), test) for metric in metrics], from_table, atol=1e-12)
