"""CSV and JSON files as programs write them, and as people save them again."""

import json

import numpy as np
import pytest

import trajstore

NAN, INF = float("nan"), float("inf")


def write_rows(file, **columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ([NAN, INF, -INF], [NAN, INF, -INF]),
        ([1, None, 3], [1, NAN, 3]),
        ([1, "NA", "3"], [1, NAN, 3]),
        (["0.5", "None", "-1.25"], [0.5, NAN, -1.25]),
        ([[1, None], None, ["2.5", NAN]], [[1, NAN], [NAN, NAN], [2.5, NAN]]),
        ([True, 0, "false"], [True, False, False]),
        ([2**63, 1, 2], np.array([2**63, 1, 2], np.uint64)),
    ],
)
def test_numbers_in_json_lines(tmp_path, imported, written, expected):
    file = write_rows(tmp_path / "a.jsonl", action=[4, 5, 6], x=written)
    np.testing.assert_array_equal(imported(file, ends=[])[0]["x"], np.array(expected), strict=True)


@pytest.mark.parametrize(
    "texts", [["007", "8"], ["12", "13"], ["1.10", "1.2"], ["NA", "None"], ["2024-01-02"] * 2]
)
def test_texts_in_json_lines_stay_texts(tmp_path, imported, texts):
    file = write_rows(tmp_path / "a.jsonl", action=[4, 5], x=texts)
    assert imported(file, ends=[])[0]["x"] == texts


def test_a_writer_may_put_every_number_in_quotes(tmp_path, imported):
    file = write_rows(tmp_path / "a.jsonl", action=["4", "5"], x=["0.50", "2"], who=["007", "8"])
    episode = imported(file, ends=[])[0]
    assert episode["action"].tolist() == [4, 5]
    assert episode["x"].tolist() == [0.5, 2]
    assert episode["who"] == ["007", "8"]


@pytest.mark.parametrize("is_list", [False, True])
@pytest.mark.parametrize("path", ["", "log.json"])
def test_rows_in_a_file_named_json(tmp_path, imported, is_list, path):
    rows = [{"episode": step // 3, "action": step} for step in range(5)]
    text = json.dumps(rows, indent=2) if is_list else "\r\n".join(map(json.dumps, rows))
    (tmp_path / "log.json").write_text(text, "utf-8-sig")
    (tmp_path / "config.json").write_text(json.dumps({"seed": 1}, indent=2))
    assert [x["action"].tolist() for x in imported(tmp_path / path)] == [[0, 1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ('{"x": 3', "not valid JSON"),
        ('{"x": "three"}', "'three' is text, but line 1 has a number"),
        ('{"x": 3, "x": 4}', "'x' twice"),
        ("[3]", "must be an object"),
    ],
)
def test_a_faulty_row_is_refused_with_its_line(tmp_path, imported, last, cause):
    (tmp_path / "a.jsonl").write_text('{"x": 1}\n\n{"x": 2}\n' + last)
    with pytest.raises(trajstore.ArgumentError, match=f"line 4.*{cause}"):
        imported(tmp_path / "a.jsonl")


@pytest.mark.parametrize("word", ["NA", "N/A", "#N/A", "NULL", "None", "nan", ""])
@pytest.mark.parametrize("form", ["1.5,1,{0}\n{0},{0},EU\n", "1,5;1;{0}\n{0};{0};EU\n"])
def test_words_for_a_missing_number_in_csv(tmp_path, imported, word, form):
    header = "x;n;region\n" if ";" in form else "x,n,region\n"
    (tmp_path / "a.csv").write_text(header + form.format(word))
    episode = imported(tmp_path / "a.csv", ends=[])[0]
    np.testing.assert_array_equal([episode["x"], episode["n"]], [[1.5, NAN], [1, NAN]])
    assert episode["region"] == [word, "EU"]


def test_a_gap_does_not_round_large_whole_numbers(tmp_path, imported):
    (tmp_path / "a.csv").write_text(f"x,stamp\n1,{2**60 + 1}\n2,NA\n")
    assert list(imported(tmp_path / "a.csv", ends=[])[0]["stamp"]) == [2**60 + 1, None]


def test_vectors_in_csv_may_hold_nan(tmp_path, imported):
    (tmp_path / "a.csv").write_text('n,x\n1,"[nan, 1.5]"\n2,[-inf  nan]\n3,\n')
    found = imported(tmp_path / "a.csv", ends=[])[0]["x"]
    np.testing.assert_array_equal(found, [[NAN, 1.5], [-INF, NAN], [NAN, NAN]])


@pytest.mark.parametrize("row", ["a_{}.jpg,0,1", "0,1", "left,0,0", "0,5;7", "up,3,-2"])
def test_a_csv_file_without_a_header_is_called_so(tmp_path, imported, row):
    (tmp_path / "a.csv").write_text("\n".join(row.format(step) for step in range(4)))
    with pytest.raises(trajstore.ArgumentError, match="no header, since line 1"):
        imported(tmp_path / "a.csv", ends=[])
