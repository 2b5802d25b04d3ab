"""Made-up secrets, given in each way that the configuration allows, reach nothing that a run leaves."""

import json
import sys
from pathlib import Path

import pytest

from megarl.checkpoints import identity
from megarl.cli.main import main
from megarl.config.loading import dump_config, load_config
from megarl.masking import MASK, is_secret, masked
from tests.support.running import overrides, small_job, train_here

AGENT = """
import json, os, sys, urllib.request
with open(sys.argv[1], "w") as file:
    json.dump({"environment": dict(os.environ), "arguments": sys.argv}, file)
body = json.dumps({"messages": [{"role": "user", "content": "q"}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
reply = json.load(urllib.request.urlopen(urllib.request.Request(url, body, headers)))
if sum(map(ord, reply["choices"][0]["message"]["content"] or "")) % 2:
    sys.exit(f"cannot go on with {sys.argv}")
"""
REWARD = "def reward(response, row, api_key, headers, service, mirror, label):\n    return len(response)\n"
IN_THE_ENVIRONMENT = [
    "PGPASSWORD",
    "GITHUB_PAT",
    "SLURM_JWT",
    "SSH_AUTH_SOCK",
    "OPENAI_API_KEY",
    "PLAIN",
    "OTHER",
]


def test_secrets_are_known_by_their_names():
    secret = (
        "key api_key OPENAI_API_KEY apiKey hf-token client_secret_2 Authorization passwd api_keys accesstoken"
    )
    harmless = "max_tokens answer_key keyword api_key_env tokenizer solution_key sep_token"
    assert list(filter(is_secret, [*secret.split(), *harmless.split()])) == secret.split()
    assert masked(["--api-key=a", "--hf-token", "b", "--tp=2"]) == [
        f"--api-key={MASK}",
        "--hf-token",
        MASK,
        "--tp=2",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "prog --api-key {} --steps 3",
        "docker run -e HF_TOKEN={} image",
        "https://host/v1?model=a&access_token={}",
        "https://{}@host/repo",
        "https://host/v1?access_token={}&model=a",
        "prog token={} apikey={}",
        "curl -H 'authorization: Basic {}' host",
        "curl -H 'Authorization: Bearer {}' host",
    ],
)
def test_of_a_text_only_the_secret_is_masked(text):
    assert masked(text.replace("{}", "sesame1")) == text.replace("{}", MASK)


def test_a_secret_is_masked_whole_and_wherever_it_is_copied_but_a_prompt_stays_as_it_is():
    assert "sesame" not in str(masked(["prog --password a#b&sesame", '{"token": "sesame"}']))
    prompt = f"Guess {MASK}. The secret_word: apple"
    settings = [
        "model.path=m",
        "env.cls=e.py:E",
        f"data.system_prompt={prompt}",
        "env.args.max_session_tokens=9",
    ]
    settings += ["env.args.api_key=sesame", "env.args.command='prog ${env.args.api_key}'"]
    text = dump_config(load_config(settings))
    assert "sesame" not in text and prompt in text and "max_session_tokens: 9" in text


def test_no_secret_reaches_a_file_of_the_run_wandb_or_the_agents_environment(
    models, tmp_path, monkeypatch, offline_wandb
):
    for name in IN_THE_ENVIRONMENT:
        monkeypatch.setenv(name, f"sesame-{name}")
    settings = small_job(models["llama"], given := tmp_path / "given", run__dir=tmp_path / "run")
    (given / "agent.py").write_text(AGENT)
    (given / "reward.py").write_text(REWARD)
    (given / "job.yaml").write_text("reward:\n  args:\n    headers: {Authorization: Bearer sesame-header}\n")
    words = "--api-key sesame-flag -e HF_TOKEN=sesame-docker --name ${oc.env:OTHER}"
    settings |= {
        "agent.command": f"{sys.executable} {given}/agent.py {given}/seen.json {words}",
        "reward.args.api_key": "sesame-typed",
        "reward.args.service": "https://127.0.0.1/v1?access_token=sesame-query",
        "reward.args.mirror": "https://sesame-user@127.0.0.1/repo",
        "reward.args.label": "${oc.env:PLAIN}",
        "log.wandb_project": "test",
        "log.trajectories": "[csv,jsonl,tensorboard,wandb]",
        "rollout.save": True,
        "rollout.prompts_per_step": 2,
        "rollout.max_new_tokens": 100,
    }
    monkeypatch.setattr(sys, "argv", ["megarl", *overrides(settings)])
    for steps in (1, 2):
        metrics = train_here(settings | {"train.steps": steps}, "agent", given / "job.yaml")
    assert main(["report", str(tmp_path / "run")]) == 0
    assert len(metrics) == 2 and any(step["rollout/failed"] for step in metrics)

    written = [path for path in tmp_path.rglob("*") if path.is_file() and given not in path.parents]
    assert any(path.suffix == ".wandb" for path in written)
    assert [path for path in written if b"sesame" in path.read_bytes()] == []
    seen = json.JSONDecoder().raw_decode((given / "seen.json").read_text())[0]
    assert "sesame" not in str(seen["environment"])
    assert {"sesame-flag", "sesame-OTHER"} < set(seen["arguments"])


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ({"user": "${oc.env:PLAIN}", "solution_key": "s"}, {"user": "sesame"}),
        ({"url": "https://host/v1?api_key=${oc.env:PLAIN}"}, {"url": MASK}),
    ],
)
def test_a_checkpoint_of_9c9c794_resumes_with_the_variables_that_it_had(monkeypatch, given, stored):
    monkeypatch.setenv("PLAIN", "sesame")
    config = load_config(
        ["model.path=m", "env.cls=e.py:E", *(f"env.args.{k}='{v}'" for k, v in given.items())]
    )
    now = identity._fixed_keys(config)
    saved = {name: value for name, value in now.items() if name != "env.on_error"} | {"env.args": stored}
    assert "env.args" not in [each.key for each in identity.allowed_changes(saved, now, config, Path())]


def test_a_change_is_noticed_in_a_prompt_or_a_setting_that_only_sounds_secret():
    def configured(word):
        settings = [f"data.system_prompt=The secret_word: {word}", f"env.args.secret_word={word}"]
        return load_config(
            ["model.path=m", "env.cls=e.py:E", "run.allow_changes=data.system_prompt", *settings]
        )

    saved, now = (identity._fixed_keys(configured(word)) for word in ("apple", "pear"))
    changes = identity.allowed_changes(saved, now, configured("pear"), Path())
    assert {each.key for each in changes} == {"data.system_prompt", "the masked values in env.args"}
