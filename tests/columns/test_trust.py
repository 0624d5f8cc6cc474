"""Pickles that the caller did not trust never reach a handle that would load them."""

from fractions import Fraction

import pytest

import trajstore

VALUES = [Fraction(1, 3), Fraction(2, 3)]


@pytest.fixture
def theirs(path):
    trajstore.open(path, "x", trusted=True).append({"a": {"share": VALUES}, "x": [1, 2]})
    return trajstore.open(path)


@pytest.fixture
def mine(tmp_path):
    store = trajstore.open(tmp_path / "mine", "x", trusted=True)
    store.append({"a": {"share": VALUES}, "x": [3, 4]})
    return store


def test_merge_refuses_untrusted_pickles_before_it_writes(theirs, mine, tmp_path):
    for sources in ([theirs], [mine, theirs], [theirs.path, mine]):
        with pytest.raises(PermissionError, match="'a/share' holds pickled objects"):
            trajstore.merge(sources, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert trajstore.merge([mine, mine], tmp_path / "out")[1]["a/share"] == VALUES


def test_a_merge_is_trusted_only_if_all_its_sources_are(theirs, mine, tmp_path):
    merged = trajstore.merge([mine.select("x"), theirs.select("x")], tmp_path / "out")
    with pytest.raises(trajstore.Error, match="trusted=True"):
        merged.map(lambda _: {"share": VALUES}, tmp_path / "pickled")


def test_untrusted_pickles_cannot_be_added_to_another_store(theirs, mine):
    stored = theirs[0]
    with mine.writer() as writer:
        for call in (
            lambda: mine.extend(theirs),
            lambda: mine.extend([mine[0], stored]),
            lambda: mine.append(stored | {"x": [5, 6]}),
            lambda: mine.append({"a": stored["a"], "x": [5, 6]}),
            lambda: writer.extend(stored, done=[False, True]),
        ):
            with pytest.raises(PermissionError, match="pickled objects"):
                call()
    assert len(mine) == 1
    mine.extend(trajstore.open(theirs.path, trusted=True))
    assert mine[1]["a/share"] == VALUES


def test_a_copy_is_trusted_no_more_than_its_source(theirs, tmp_path):
    copies = [
        theirs.copy(tmp_path / "files"),
        theirs.select("a").copy(tmp_path / "view"),
        theirs.map(lambda episode: episode, tmp_path / "map"),
    ]
    for copy in copies:
        with pytest.raises(PermissionError, match="pickled objects"):
            copy[0]["a/share"]
        assert trajstore.open(copy.path, trusted=True)[0]["a/share"] == VALUES
