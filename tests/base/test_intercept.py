"""Wrappers come off in any order."""

from itertools import permutations

import pytest

from lightning_snapshot.base.intercept import intercept


class Speaker:
    def say(self):
        return ""


@pytest.mark.parametrize("order", list(map("".join, permutations("abc"))))
def test_each_wrapper_stops_when_it_is_undone_and_none_is_left(order):
    speaker = Speaker()
    undo = {letter: intercept(speaker, "say", lambda say, letter=letter: say() + letter) for letter in "abc"}
    for done, letter in enumerate(order, 1):
        undo[letter]()
        assert speaker.say() == "".join(sorted(order[done:]))
    assert not vars(speaker)
