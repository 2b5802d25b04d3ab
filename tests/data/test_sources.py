"""Data through the real `datasets` library."""

import datasets
import pytest

from megarl import UserError
from megarl.config.data import DataConfig
from megarl.data.dataset import Dataset, build_dataset
from megarl.data.sources import find_files, is_hub_name
from tests.support.running import write_jsonl

SPLITS = {"train": [{"question": "a", "answer": "1"}] * 3, "test": [{"question": "b", "answer": "2"}]}


def rows_of(entry, key, folder):
    examples = Dataset(build_dataset([find_files(str(entry), key)], DataConfig(), folder / "copy"))
    return [example.row for example in examples], examples[0].source


def test_a_saved_dataset_gives_the_usual_split_or_the_one_that_is_named(tmp_path):
    saved = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in SPLITS.items()})
    saved.save_to_disk(tmp_path / "sums", num_shards={"train": 2, "test": 1})
    assert rows_of(tmp_path / "sums", "data.train", tmp_path) == (SPLITS["train"], "sums")
    assert rows_of(tmp_path / "sums", "data.eval", tmp_path)[0] == SPLITS["test"]
    assert rows_of(tmp_path / "sums@test", "data.train", tmp_path)[0] == SPLITS["test"]
    assert rows_of(tmp_path / "sums/test", "data.train", tmp_path)[0] == SPLITS["test"]
    assert rows_of(tmp_path / "sums/train/*.arrow", "data.train", tmp_path)[0] == SPLITS["train"]
    with pytest.raises(UserError, match=r"has the splits \['train', 'test'\]"):
        find_files(f"{tmp_path}/sums@dev", "data.eval")


def test_a_hub_name_is_passed_to_datasets_with_its_subset_and_split(tmp_path, monkeypatch):
    """A folder of files stands in for the hub's repository."""
    (tmp_path / "repository").mkdir()
    for name, rows in SPLITS.items():
        write_jsonl(tmp_path / f"repository/{name}.jsonl", rows)
    load, asked = datasets.load_dataset, []

    def load_locally(*names, **options):
        asked.append(names)
        return load(str(tmp_path / "repository"), cache_dir=str(tmp_path / "cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    assert rows_of("someone/sums:main@test", "data.train", tmp_path) == (SPLITS["test"], "someone/sums")
    assert asked == [("someone/sums", "main")]


def test_what_could_be_a_path_is_no_hub_name():
    names = [
        "openai/gsm8k",
        "openai/gsm8k:main@test",
        "data/train.jsonl",
        "tests/data",
        "./a/b",
        "a/*",
        "a/b/c",
    ]
    assert list(filter(is_hub_name, names)) == names[:2]
