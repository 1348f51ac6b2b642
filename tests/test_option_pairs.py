"""Any two options of a run give a result with a report, or one clear message."""

import html
import itertools
import random

import pytest

import noverec_nb as nr
from noverec_nb.present.figures import FIGURES, Canvas, figures_of
from noverec_nb.present.report import render
from noverec_nb.present.summary import advice

CHOICES = {
    "protocol": [{}, {"split": "last"}, {"split": "time"}, {"split": "random"}, {"preset": "paper"}],
    "k": [{"k": 1}, {"k": 5}],
    "metrics": [{"metrics": "NDCG@5"}, {"metrics": "Coverage@3,EPC"}, {"metrics": "ILD@20"}],
    "goals": [{}, {"goals": "Gini"}, {"goals": "ILD@5,EPC"}],
    "budget": [{"budget": 0}, {"budget": 0.3}],
    "model": [{}, {"model": "itemknn"}, {"signals": "rp3beta"}],
    "methods": [{}, {"methods": "xquad"}],
    "rows": [{}, {"min_rating": 3}, {"min_item": 5}],
    "rules": [{}, {"rules": {"at_most": {"genres": 3}}}],
}


def covering_cases():
    """Few cases that between them hold every pair of choices."""
    sizes, draw = [len(each) for each in CHOICES.values()], random.Random(0)

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    left = set().union(*map(pairs, itertools.product(*map(range, sizes))))
    while left:
        case = max(
            ([draw.randrange(size) for size in sizes] for _ in range(300)), key=lambda one: len(pairs(one) & left)
        )
        left -= pairs(case)
        yield {name: value for each, at in zip(CHOICES.values(), case, strict=True) for name, value in each[at].items()}


@pytest.mark.parametrize("options", list(covering_cases()), ids=str)
def test_a_pair_of_options(shop, options):
    if {"model", "preset"} <= options.keys():
        with pytest.raises(nr.InputError, match="Drop one"):
            nr.run(*shop, **options)
        options = {name: value for name, value in options.items() if name != "model"}
    result = nr.run(*shop, **options)
    names = figures_of(result)
    for name in names:
        FIGURES[name].draw(Canvas(result, False))
    pictures = dict.fromkeys(names, b"")
    assert advice(result).sentence in html.unescape(render(result, pictures, pictures))
    assert result.summary in repr(result)
