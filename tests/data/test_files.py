"""Files as people save them give the clean file's examples, or an error with file, line and cause."""

import csv
import gzip
import io
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megarl import UserError
from megarl.data.config import DataConfig
from megarl.data.dataset import Dataset, build_dataset
from megarl.data.files import find_files
from megarl.data.rows import MAX_ROW_BYTES
from tests.support.running import run, write_jsonl

ROWS = [{"prompt": 'Say "é", then;\nstop.', "answer": "007"}, {"prompt": "=2+2 [1]", "answer": "4.0"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "It's 1+1?"}]


def table(delimiter=",", header=("prompt", "answer"), rows=None):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *(rows or map(dict.values, ROWS))]
    )
    return text.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(files, **settings):
        for name, content in files.items():
            if name.endswith(".parquet") and isinstance(content, list):
                pq.write_table(pa.Table.from_pylist(content), tmp_path / name)
            elif isinstance(content, list):
                write_jsonl(tmp_path / name, content)
            else:
                (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        paths = find_files([str(tmp_path / name) for name in files], "data.train")
        return list(Dataset(build_dataset(paths, DataConfig(**settings), tmp_path / "copy")))

    return load


SAME = {
    "plain.parquet": ROWS,
    "plain.jsonl": JSONL,
    "bom_crlf_blank.jsonl": "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "zipped.JSONL.gz": gzip.compress(JSONL.encode()),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS, indent=2),
    "spaced.csv": table().replace(",answer", ", answer").replace(",007", ", 007"),
    "plain.csv": table(),
    "plain.tsv": table("\t"),
    "semicolons.csv": "sep=;\n" + table(";"),
    "excel.csv": ("\ufeff" + table()).replace("\n", "\r\n"),
    "unicode_text.csv": table("\t").encode("utf-16"),
    "header_case.csv": table(header=(" Prompt", "ANSWER ")),
    "title.csv": "Questions,\n\n" + table() + ",\n\n",
    "title_that_names_a_column.csv": "Prompt\n" + table(),
    "index_column.csv": table(
        header=("", "prompt", "answer"), rows=[(n, *r.values()) for n, r in enumerate(ROWS)]
    ),
    "zipped.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_rows(load, name):
    examples = load({name: SAME[name]})
    assert [example.row for example in examples] == ROWS
    assert [example.messages for example in examples] == [
        [{"role": "user", "content": r["prompt"]}] for r in ROWS
    ]


def test_a_json_array_larger_than_the_read_buffer_is_read_whole(load):
    rows = [{"prompt": "é😀" * (n % 97) + "x", "answer": n * 1.5e-7, "hard": n % 2 == 0} for n in range(3000)]
    assert [example.row for example in load({"big.json": json.dumps(rows)})] == rows


@pytest.mark.parametrize("cell", [json.dumps(CHAT), repr(CHAT)])
def test_messages_may_be_held_as_text(load, cell):
    assert load({"a.csv": table(rows=[(cell, "2")])})[0].messages == CHAT


def test_the_schemas_of_other_trainers_load_together(load):
    verl = dict(
        prompt=CHAT, data_source="openai/gsm8k", reward_model={"ground_truth": "007"}, extra_info={"n": 1}
    )
    files = {
        "verl.parquet": [verl],
        "other.parquet": [verl | dict(reward_model={"ground_truth": [1, 2]}, extra_info={"split": ["x"]})],
        "trl.jsonl": [{"prompt": CHAT, "solution": "2"}],
        "slime.jsonl": [{"input": "1+1?", "label": "007"}],
        "gsm8k.jsonl": [{"question": "How many?", "answer": "Add them.\n#### 1,018"}],
    }
    examples = load(files)
    assert [example.row["answer"] for example in examples] == ["007", [1, 2], "2", "007", "1018"]
    assert (
        examples[-1].as_written["answer"] == "Add them.\n#### 1,018"
        and examples[-1].as_written["label"] is None
    )
    assert [example.source for example in examples] == ["openai/gsm8k"] * 2 + ["trl", "slime", "gsm8k"]
    assert [example.row.get("extra_info") for example in examples[:2]] == [{"n": 1}, {"split": ["x"]}]
    assert [example.messages[-1]["content"] for example in examples[2:]] == ["It's 1+1?", "1+1?", "How many?"]


def test_a_system_prompt_and_a_template_are_applied(load):
    rows = [{"q": "1+1?", "hint": "add", "gold": "2"}, {"q": CHAT, "hint": "sum", "gold": "2"}]
    settings = dict(
        prompt_key="q",
        answer_key="gold",
        system_prompt="Think.",
        prompt_template=r"{prompt} {hint} \boxed{x}",
    )
    plain, chat = load({"a.jsonl": rows}, **settings)
    assert [m["content"] for m in plain.messages] == ["Think.", r"1+1? add \boxed{x}"]
    assert [m["content"] for m in chat.messages] == ["Be brief.", r"It's 1+1? sum \boxed{x}"]
    assert plain.row["answer"] == "2"
    with pytest.raises(UserError, match="would show the model the reference answer"):
        load({"a.jsonl": ROWS}, prompt_template=r"{prompt} Reply as \boxed{answer}")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": oops}\n', "a.jsonl, line 4: not valid JSON"),
        ("a.jsonl", JSONL + "[1]", "line 3: expected an object"),
        ("a.jsonl", [{"text": "x"}], r"line 1: no column 'prompt' among \['text'\]"),
        ("a.jsonl", [{"instruction": "x", "input": "y"}], "line 1: the prompt could be any of"),
        ("a.jsonl", [{"prompt": "x", "Prompt": "y"}], "differ only in case"),
        ("a.jsonl", [{"prompt": [{"role": "human", "content": "x"}]}], "the role 'human' is none of"),
        ("a.jsonl", [{"prompt": 3}], "must be text, or a list of messages"),
        ("a.jsonl", [{"prompt": '[{"role": "user", '}], "looks like JSON"),
        ("a.jsonl", [{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}], "must be text"),
        (
            "a.jsonl",
            [{"messages": [{"role": "assistant", "content": "x"}]}],
            "ends with the assistant's reply",
        ),
        ("a.jsonl", '{"prompt": "\\ud800"}', "line 1: .*surrogates"),
        ("a.jsonl", "\n", "a.jsonl has no rows"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "cannot read .*a.jsonl.gz"),
        ("a.json", '[\n{"prompt": "x"},\n{"prompt" "y"}]', "line 3: not valid JSON"),
        ("a.json", '[\n{"prompt": "x"},\n', "ends before its closing"),
        (
            "a.parquet",
            [{"prompt": "x"}, {"prompt": None}],
            "a.parquet, row 2: the prompt in 'prompt' is empty",
        ),
        ("a.parquet", "not parquet", "cannot read .*a.parquet"),
        ("a.csv", table() + "one, two,3\n", "line 5: 3 cells under a header of 2; put quotes"),
        ("a.csv", table() + "Total: 2\n", "line 5: 1 cells"),
        ("a.csv", table() + '"never closed,1\nx,2\n', "line 5: a cell's quotes"),
        ("a.csv", table().encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.csv", "text,gold\nwhat,1\ninput,2\n", "line 1: expected a header"),
        ("a.csv", "prompt,prompt\na,b\n", "names a column twice"),
        ("a.xlsx", "", "expected a .parquet"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(load, name, content, message):
    with pytest.raises(UserError, match=message):
        load({name: content})


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_an_oversized_row_is_refused_without_being_read_to_its_end(load, name):
    opening = b'prompt\n"' if name.endswith("csv") else b'\n{"prompt": "'
    endless = gzip.compress(opening) + gzip.compress(b"x" * MAX_ROW_BYTES) * 5 + b"damaged from here on"
    with pytest.raises(UserError, match="line 2: the row is over the limit of 8 MiB"):
        load({f"{name}.gz": endless})


def test_the_checked_copy_is_reused_until_the_file_changes(load, tmp_path):
    load({"a.jsonl": ROWS})
    made = (tmp_path / "copy/rows.arrow").stat().st_mtime_ns
    build_dataset([tmp_path / "a.jsonl"], DataConfig(), tmp_path / "copy")
    assert (tmp_path / "copy/rows.arrow").stat().st_mtime_ns == made
    assert [example.row for example in load({"a.jsonl": ROWS[::-1]})] == ROWS[::-1]


def test_the_preparation_tool_takes_final_answers_from_gsm8k_and_math(load, tmp_path):
    gsm8k = write_jsonl(tmp_path / "train.jsonl", [{"question": "Q", "answer": "so\n#### 1,200"}])
    problems = [
        {"problem": "P", "solution": r"\boxed{1} no, $\boxed{\frac{1}{2}}$"},
        {"problem": "R", "solution": "?"},
    ]
    math = write_jsonl(tmp_path / "test.jsonl", problems)
    for kind, file, answer in (("gsm8k", gsm8k, "1200"), ("math", math, r"\frac{1}{2}")):
        run([sys.executable, "tools/prepare_data.py", kind, tmp_path / kind, "--files", file])
        (example,) = load({"prepared.jsonl": (tmp_path / kind / file.name).read_text()})
        assert (example.row["answer"], example.source) == (answer, kind)
        assert example.messages[0]["content"].endswith(r"\boxed{}.")
