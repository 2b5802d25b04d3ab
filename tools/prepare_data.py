"""Writes GSM8K or a MATH-style set as JSONL prompts for `reward.fn=math`.

python tools/prepare_data.py gsm8k data/gsm8k                      # from the Hugging Face hub
python tools/prepare_data.py math data/math --files test.parquet   # from files, one output each
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import snapshot_download

from megarl.chat.message import as_dicts
from megarl.config.data import DataConfig
from megarl.data.dataset import Dataset, build_dataset
from megarl.data.sources import DataFile, find_files
from megarl.errors import UserError
from megarl.rewards.extraction import boxes

HUB = {"gsm8k": ("openai/gsm8k", "main"), "math": ("DigitalLearningGmbH/MATH-lighteval", "data")}
INSTRUCTION = r"Reason step by step, and put your final answer in \boxed{}."


def download(repository: str, subfolder: str) -> dict[str, list[Path]]:
    try:
        root = Path(
            snapshot_download(repository, repo_type="dataset", allow_patterns=f"{subfolder}/*.parquet")
        )
    except Exception as error:
        raise UserError(
            f"cannot download {repository} ({type(error).__name__}); pass local --files"
        ) from error
    splits: dict[str, list[Path]] = {}
    for path in sorted((root / subfolder).glob("*.parquet")):
        splits.setdefault(path.stem.partition("-")[0], []).append(path)  # train-00000-of-00002.parquet
    return splits


def convert(path: Path, source: str, instruction: str) -> Iterator[dict[str, object] | None]:
    """None stands for a row that has no final answer."""
    config = DataConfig(prompt_template=f"{{prompt}}\n\n{instruction}".strip())
    with tempfile.TemporaryDirectory() as cache:
        rows = Dataset(build_dataset([[DataFile(path, source)]], config, Path(cache)))
        examples = [rows[number] for number in range(len(rows))]
    for example in examples:
        answer = example.row.get("answer")
        if answer is not None and answer == example.row.get("solution"):
            answer = next((content for _, _, content in reversed(list(boxes(answer)))), None)
        usable = answer not in (None, "")
        yield (
            {"prompt": as_dicts(example.messages), "answer": str(answer), "data_source": example.source}
            if usable
            else None
        )


def write_split(files: list[Path], output: Path, source: str, instruction: str) -> None:
    if output.exists():
        raise UserError(f"{output} exists already")
    rows = [row for path in files for row in convert(path, source, instruction)]
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("".join(json.dumps(row) + "\n" for row in rows if row))
    print(f"{output}: {len(rows) - rows.count(None)} rows; {rows.count(None)} had no final answer")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=HUB)
    parser.add_argument("output", type=Path, help="folder to write to")
    parser.add_argument("--files", nargs="+", help="local files or globs, instead of the hub")
    parser.add_argument("--instruction", default=INSTRUCTION, help="appended to each question")
    arguments = parser.parse_args()
    splits: dict[str, list[Path]] = {} if arguments.files else download(*HUB[arguments.kind])
    for path in [
        file.path for pattern in arguments.files or [] for file in find_files(pattern, "data.train")
    ]:
        splits.setdefault(path.name.partition(".")[0], []).append(path)
    for name, files in splits.items():
        write_split(files, arguments.output / f"{name}.jsonl", arguments.kind, arguments.instruction)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
