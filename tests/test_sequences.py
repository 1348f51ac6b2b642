"""Files with a user and their items on each line."""

import numpy as np
import pandas as pd
import pytest

import noverec_nb as nr

LINES = {1: [5, 3, 9], 2: [9, 4], 3: [7, 5, 4, 3], 4: [3, 8, 2, 9, 5], 5: [2]}


def text_of(lines, between=" ", end="\n"):
    return "".join(between.join(map(str, [user, *items])) + end for user, items in lines.items())


def histories(data):
    return data.events.sort_values("timestamp").groupby("user_id")["item_id"].agg(list).to_dict()


@pytest.mark.parametrize("between", [" ", "\t", ",", ";", "  "])
@pytest.mark.parametrize("end", ["\n", "\r\n", " \n", "\n\n"])
def test_each_line_is_a_history_and_all_end_at_one_time(between, end, save):
    data = nr.read(save(text_of(LINES, between, end), "log.txt"))
    assert histories(data) == LINES
    assert data.events.groupby("user_id")["timestamp"].max().nunique() == 1


def test_lines_of_one_length_or_of_words_need_the_option(save):
    even = {1: [5, 3, 4], 2: [9, 4, 5]}
    words = {"ann": ["b", "a"], "bob": ["c", "a", "b"]}
    for lines in [even, words]:
        assert histories(nr.read(save(text_of(lines), "log.txt"), columns="item=2-")) == lines


def test_items_that_are_sorted_by_number_have_no_order_of_time(save):
    assert nr.read(save(text_of({user: sorted(items) for user, items in LINES.items()}))).timestamps is None
    assert nr.read(save(text_of(LINES)), columns="timestamp=").timestamps is None


def test_a_run_holds_out_each_lines_last_item_and_cannot_replay(save):
    rng = np.random.default_rng(0)
    lines = {user: ((rng.integers(60) + np.arange(rng.integers(4, 12))) % 60).tolist() for user in range(200)}
    file = save(text_of(lines), "log.txt")
    result = nr.run(file)
    targets = result.heldout.query("split == 'test'").set_index("user_id")["item_id"]
    assert targets.to_dict() == {user: items[-1] for user, items in lines.items()}
    with pytest.raises(nr.InputError, match="order but no times"):
        nr.run(file, refresh="live")


def test_lines_as_pandas_saves_them_are_read_alike(save):
    padded = pd.DataFrame([pd.Series([user, *items]) for user, items in LINES.items()])
    assert histories(nr.read(save(padded.to_csv(index=False, header=False)))) == LINES


@pytest.mark.parametrize("above", ["Export of last week", "user items", "sep=,", "# one user a line"])
def test_a_line_of_words_above_the_numbers_is_never_taken_for_a_user(above, save):
    assert histories(nr.read(save(f"{above}\n{text_of(LINES)}", "log.txt"), columns="item=2-")) == LINES
