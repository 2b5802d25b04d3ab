"""Files as people save them give the clean file's examples, or an error with file, line and cause."""

import csv
import gzip
import io
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather

from megarl import UserError
from megarl.chat.message import as_dicts
from megarl.config.data import DataConfig
from megarl.data.dataset import Dataset, build_dataset
from megarl.data.limits import MAX_ROW_BYTES
from megarl.data.sources import find_files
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
    def load(files, needs_prompt=True, **settings):
        for name, content in files.items():
            if name.endswith(".parquet") and isinstance(content, list):
                pq.write_table(pa.Table.from_pylist(content), tmp_path / name)
            elif isinstance(content, pa.Table):
                (pq.write_table if name.endswith(".parquet") else feather.write_feather)(
                    content, tmp_path / name
                )
            elif isinstance(content, list):
                write_jsonl(tmp_path / name, content)
            else:
                (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        paths = [find_files(str(tmp_path / name), "data.train") for name in files]
        return list(Dataset(build_dataset(paths, DataConfig(**settings), tmp_path / "copy", needs_prompt)))

    return load


SAME = {
    "plain.parquet": ROWS,
    "plain.arrow": pa.Table.from_pylist(ROWS),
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
    assert [as_dicts(example.messages) for example in examples] == [
        [{"role": "user", "content": r["prompt"]}] for r in ROWS
    ]


def test_a_json_array_larger_than_the_read_buffer_is_read_whole(load):
    rows = [{"prompt": "é😀" * (n % 97) + "x", "answer": n * 1.5e-7, "hard": n % 2 == 0} for n in range(3000)]
    assert [example.row for example in load({"big.json": json.dumps(rows)})] == rows


@pytest.mark.parametrize("cell", [json.dumps(CHAT), repr(CHAT)])
def test_messages_may_be_held_as_text(load, cell):
    assert as_dicts(load({"a.csv": table(rows=[(cell, "2")])})[0].messages) == CHAT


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
    assert [as_dicts(example.messages)[-1]["content"] for example in examples[2:]] == [
        "It's 1+1?",
        "1+1?",
        "How many?",
    ]


def test_a_system_prompt_and_a_template_are_applied(load):
    rows = [{"q": "1+1?", "hint": "add", "gold": "2"}, {"q": CHAT, "hint": "sum", "gold": "2"}]
    settings = dict(
        prompt_key="q",
        answer_key="gold",
        system_prompt="Think.",
        prompt_template=r"{prompt} {hint} \boxed{x}",
    )
    plain, chat = load({"a.jsonl": rows}, **settings)
    assert [m["content"] for m in as_dicts(plain.messages)] == ["Think.", r"1+1? add \boxed{x}"]
    assert [m["content"] for m in as_dicts(chat.messages)] == ["Be brief.", r"It's 1+1? sum \boxed{x}"]
    assert plain.row["answer"] == "2"
    with pytest.raises(UserError, match="would show the model the reference answer"):
        load({"a.jsonl": ROWS}, prompt_template=r"{prompt} Reply as \boxed{answer}")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": oops}\n', "a.jsonl, line 4: not valid JSON"),
        ("a.jsonl", JSONL + "[1]", "line 3: expected an object"),
        ("a.jsonl", [{"text": "x"}], r"line 1: no column 'prompt' among \['text'\]"),
        ("a.jsonl", [{"question": "x", "problem": "y"}], "line 1: the prompt could be any of"),
        ("a.jsonl", [{"prompt": "x", "Prompt": "y"}], "differ only in case"),
        ("a.jsonl", [{"prompt": [{"role": "robot", "content": "x"}]}], "the role 'robot' is none of"),
        ("a.jsonl", [{"instruction": "x", "history": 5}], "'history' must be a list"),
        ("a.jsonl", [{"prompt": 3}], "must be text, or a list of messages"),
        ("a.jsonl", [{"prompt": '[{"role": "user", '}], "looks like JSON"),
        ("a.jsonl", [{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}], "of the type image"),
        ("a.jsonl", [{"prompt": [{"role": "user", "content": [{"type": "x"}]}]}], "of the type 'x'"),
        ("a.jsonl", [{"prompt": [{"role": "user", "content": "x", "images": ["aGk="]}]}], "with 'images'"),
        ("a.jsonl", [{"prompt": "<image> What is it?", "image": "7"}], "with 'image'"),
        ("a.jsonl", [{"prompt": "x", "images": ["cat.PNG"]}], "with 'images'"),
        ("a.jsonl", [{"prompt": "x", "images": [{"image": "file:///a.png"}]}], "with 'images'"),
        ("a.csv", 'prompt,Image\nx,"data:image/png;base64,aGk="\n', "with 'Image'"),
        ("a.parquet", [{"prompt": "x", "audio": {"bytes": b"x", "path": None}}], "with 'audio'"),
        (
            "a.jsonl",
            [{"messages": [{"role": "assistant", "content": "x"}]}],
            "holds only the assistant's reply",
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
        ("a.csv", table().encode("cp1252"), "is not UTF-8 text; save it as UTF-8"),
        ("a.csv", "text,gold\nwhat,1\ninput,2\n", "line 1: expected a header"),
        ("a.csv", "prompt,prompt\na,b\n", "names a column twice"),
        ("a.tsv", 'prompt\tanswer\n"a\t1\nb\t2\nc"\t3\n', "line 2: a quote opens a cell"),
        ("a.jsonl", [{"question": "x"}, {"problem": "y"}], "line 2: the prompt could be any of"),
        (
            "a.jsonl",
            [{"prompt": "x", "question": "y"}, {"question": "z"}],
            "line 2: the prompt in 'prompt' is empty",
        ),
        ("a.csv", "prompt,label,ground_truth\na,easy,1\n", r"any of \['label', 'ground_truth'\].*answer_key"),
        ("a.csv", "prompt,solution,short_answer\na,so 1,1\n", r"any of \['solution', 'short_answer'\]"),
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
    build_dataset([find_files(str(tmp_path / "a.jsonl"), "")], DataConfig(), tmp_path / "copy")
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
        assert as_dicts(example.messages)[0]["content"].endswith(r"\boxed{}.")


@pytest.mark.parametrize(
    ("name", "content", "answers"),
    [
        ("a.csv", "prompt,answer,label\na,,easy\nb,2,hard\n", ["", "2"]),
        ("a.jsonl", [{"prompt": "a", "label": "easy"}, {"prompt": "b", "answer": "2"}], [None, "2"]),
        ("a.csv", "prompt,label,ground_truth\na,3,3\n", ["3"]),
        ("a.jsonl", [{"prompt": "a", "answer": None, "reward_model": {"ground_truth": "4"}}], ["4"]),
        (
            "a.jsonl",
            [{"question": "a", "answer": text} for text in ("####\n72", "#### Step 2")],
            ["72", "#### Step 2"],
        ),
        ("a.csv", "prompt,solution,final_answer\na,Add 1 and 2.,3\n", ["3"]),
        (
            "a.jsonl",
            [
                {"question": "a", "answer": f"so\n#### {final}"}
                for final in ("(1,2)", "1,2", "-1,234.5", "(1, 2)")
            ],
            ["(1,2)", "1,2", "-1234.5", "(1, 2)"],
        ),
    ],
)
def test_the_reference_comes_from_one_column_of_a_file_and_keeps_its_commas(load, name, content, answers):
    assert [example.row["answer"] for example in load({name: content})] == answers


@pytest.mark.parametrize("settings", [dict(prompt_key="task"), dict(needs_prompt=False)])
def test_a_single_column_stays_one_whatever_its_cells_hold(load, settings):
    lines = ["Count the files", "ls | wc -l", "cat a | sort", "a; b", "input | output"]
    examples = load({"a.csv": "\n".join(["task", *lines])}, **settings)
    assert [example.row for example in examples] == [{"task": line} for line in lines]


@pytest.mark.parametrize("title", ["Levels\n\n", "Levels;\n", ""])
def test_an_environments_table_may_have_a_title(load, title):
    assert load({"a.csv": title + "map;size\na;3\n"}, needs_prompt=False)[0].row == {"map": "a", "size": "3"}


@pytest.mark.parametrize(
    "text",
    ["word\ncat\n\nanswer\n", "word,kind,\ncat,noun,\nanswer,verb,x\n", "word\n\nls | wc\ninput | tools\n"],
)
def test_no_row_of_an_environments_table_is_taken_for_its_header(load, text):
    assert ["word" in example.row for example in load({"a.csv": text}, needs_prompt=False)] == [True, True]


def test_a_skipped_title_is_named(load, caplog):
    assert len(load({"a.csv": "Sums\nprompt,answer\na,1\n"})) == 1
    assert "line 2 is read as the header" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        'prompt,answer\n"Hello,1\nb,2\nsize 5",3\n',
        'prompt,answer\n"Hello, 1\nsize 5", 3\n',
        'prompt, answer\n"Hello, 1\nsize 5", 3\n',
        'prompt\n"Hello\nsize 5"\n',
        'prompt,answer\n"What is 1+1?,2\nWhat is 2+2?, 4\nHow long is 5",6\n',
        'prompt,answer\n"Hello,1\nb,c,2\nsize 5",3\n',
    ],
)
def test_a_quote_that_may_have_merged_rows_is_refused_unless_it_is_said_to_be_meant(load, text):
    with pytest.raises(UserError, match=r"line 2: a quote opens a cell.*data\.allow=multiline_cells"):
        load({"a.csv": text})
    assert len(load({"a.csv": text}, allow=["multiline_cells"])) == 1


@pytest.mark.parametrize("row", ["Once upon a time,", ","])
def test_a_trailing_comma_in_a_file_of_one_column_is_not_dropped(load, row):
    with pytest.raises(UserError, match="put quotes around cells that contain ','"):
        load({"a.csv": f"prompt\nfirst\n{row}\n"})


def test_prose_of_two_lines_is_one_cell(load):
    (example,) = load({"a.csv": 'prompt,answer\n"Add 1, then 2.\nWhat is it?",3\n'})
    assert example.row == {"prompt": "Add 1, then 2.\nWhat is it?", "answer": "3"}


def test_only_schemas_in_a_column_of_tools_reach_the_prompt(load):
    schema = {"type": "function", "function": {"name": "f"}}
    cells = [[{"name": "hammer", "price": 3}], "[{hammer}]", schema, [json.dumps(schema)]]
    examples = load({"a.jsonl": [{"prompt": "a", "Tools": cell} for cell in cells]})
    assert [example.tools for example in examples] == [[], [], [schema], [schema]]
    assert [example.row["Tools"] for example in examples] == cells


CELLS = st.text("ab,;\t|\"' \n", min_size=1, max_size=8).filter(lambda text: text.strip())


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["a.csv", "a.tsv"]),
    st.sampled_from([1, 2]),
)
def test_a_table_in_any_dialect_reads_back_the_same_or_is_refused(
    load, rows, delimiter, quoting, ending, name, width
):
    text, rows = io.StringIO(), [row[:width] for row in rows]
    header = ("prompt", "answer")[:width]
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending).writerows([header, *rows])
    try:
        examples = load({name: text.getvalue()}, allow=["multiline_cells"])
    except UserError:
        assert width == 1
    else:
        assert [tuple(example.row.values()) for example in examples] == rows


def test_arrows_json_is_parsed_and_its_padding_does_not_reach_the_model(load):
    def calling(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return [
            CHAT[1],
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "2"},
        ]

    rows = [
        {
            "prompt": calling(x=1),
            "tools": [{"name": "f", "description": "d"}],
            "chat_template_kwargs": {"a": True},
        },
        {"prompt": calling(y="z"), "tools": [{"title": "g"}], "chat_template_kwargs": {"b": 1}},
    ]
    rows[0]["prompt"][0] = rows[1]["prompt"][0] = CHAT[1] | {"tool_calls": None}
    info = pa.array(['{"n": [1, null]}', None], pa.json_())
    first, second = load({"a.parquet": pa.Table.from_pylist(rows).append_column("extra", info)})
    assert (as_dicts(first.messages), as_dicts(second.messages)) == (calling(x=1), calling(y="z"))
    assert (first.tools, second.template_variables) == (
        [{"type": "function", "function": {"name": "f", "description": "d"}}],
        {"b": 1},
    )
    assert (first.row["extra"], second.row["extra"]) == ({"n": [1, None]}, None)


def test_a_row_has_its_own_id_or_its_place(load):
    rows = [{"prompt": "a", "id": 0}, {"prompt": "b", "extra_info": {"index": 7}}, {"prompt": "c"}]
    assert [example.id for example in load({"a.jsonl": rows})] == ["0", "7", "a.jsonl:3"]


@pytest.mark.parametrize("name", ["rows.arrow", "summary.json", "seal"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data.replace(b"007", b"008"), None])
def test_a_damaged_copy_is_rebuilt(load, tmp_path, name, damage):
    load({"a.jsonl": ROWS})
    path = tmp_path / "copy" / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    rebuilt = build_dataset([find_files(str(tmp_path / "a.jsonl"), "")], DataConfig(), tmp_path / "copy")
    assert [example.row for example in Dataset(rebuilt)] == ROWS


@pytest.mark.parametrize("image", ["python:3.11", "org/task_1:latest", [], None])
def test_a_container_or_an_empty_cell_is_no_image(load, image):
    assert len(load({"a.jsonl": [{"prompt": "x", "image": image}]})) == 1
