import re
import sys

from megarl import Config
from megarl.config.validation import walk
from tests.support.running import ROOT, run

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("recipes/*/README.md")]


def test_the_configuration_page_is_up_to_date():
    assert (ROOT / "docs/configuration.md").read_text() == run(
        [sys.executable, "tools/config_reference.py"]
    ).stdout


def test_the_docs_name_only_keys_and_pages_that_exist():
    keys = {name for name, _, _ in walk(Config())} | {"rollout.top_p", "rollout.top_k"}
    sections = "|".join({key.partition(".")[0] for key in keys})
    for page in PAGES:
        named = set(re.findall(rf"[` ]((?:{sections})\.[a-z_0-9]+)[`=]", page.read_text()))
        assert {
            name for name in named - keys if not name.endswith((".py", ".jsonl", ".safetensors"))
        } == set(), page
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page, link)
