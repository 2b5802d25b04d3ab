"""The report, as a person sees it in Chromium. Run folders are written by the real loggers."""

import json
import re
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest
from playwright.sync_api import expect, sync_playwright

import megarl
from megarl.cli.report import selection
from megarl.cli.report.page import write_report
from megarl.errors import UserError
from megarl.images import name_of
from megarl.samples import Trajectory
from megarl.tracking.files import write_trajectories
from tests.support.pictures import encoded, picture
from tests.support.running import ROOT, read_metrics, run, small_job, train_here, write_jsonl
from tests.support.simulated import SimulatedRank
from tests.support.tiny import make_model

LOGGERS = pytest.mark.parametrize("logger", ["csv", "jsonl"])
MARKUP = "</script><!--<script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">$data"


def make_run(folder, rows=None, status="finished"):
    folder.mkdir(parents=True)
    (folder / "status").write_text(f"{status}\n")
    rows = rows or [{"reward/mean": 0.25}, {"reward/mean": 0.5}, {"reward/mean": 0.75}]
    write_jsonl(folder / "metrics.jsonl", [{"step": step, **row} for step, row in enumerate(rows, 1)])
    return folder


def log(folder, step, responses, rewards=None, *, logger="csv", split="train", prompt="a question"):
    """Groups of two. An episode without a reward has timed out."""
    rewards = rewards or [1.0] * len(responses)
    episodes = [
        Trajectory(n // 2, n, "sums", prompt, response, reward, "timeout" if reward is None else None)
        for n, (response, reward) in enumerate(zip(responses, rewards, strict=True))
    ]
    path = folder / f"trajectories/{split}_{step:06}.{logger}"
    assert write_trajectories(path, step, episodes, SimulatedRank(0, 1, [])) is None


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def view(browser, tmp_path):
    """Opens the runs' report. Every test also checks that the page logs no error and fetches nothing."""
    page = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True)
    out, faults = tmp_path / "report.html", []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
    page.on("request", lambda sent: None if sent.url.startswith(out.as_uri()) else faults.append(sent.url))

    def open_report(*runs, tab="curves"):
        write_report(runs, out)
        page.goto(f"{out.as_uri()}#{tab}")
        return page

    expect.set_options(timeout=15_000)
    yield open_report
    page.close()
    assert not faults


def chart(page, title):
    return page.get_by_role("figure", name=title, exact=True)


def column(page, number):
    return page.locator(f".episode td:nth-child({number})")


def responses(page):
    return column(page, 5)


def hover_last_step(page, title):
    plot = chart(page, title).locator("svg")
    plot.hover(position={"x": plot.bounding_box()["width"] - 16, "y": 50})
    return page.locator("#tooltip")


@pytest.fixture(scope="module")
def ppo_run(models, tmp_path_factory):
    changes = dict(algorithm__estimator="gae", algorithm__kl_coef=0.1, eval__max_prompts=2)
    job = small_job(models["llama"], tmp_path_factory.mktemp("ppo"), **changes)
    train_here(job | {"data.eval": job["data.train"]}, "ppo")
    return job["run.dir"]


def test_a_real_ppo_run_shows_its_curves_and_episodes(ppo_run, view):
    page, metrics = view(ppo_run), read_metrics(ppo_run)

    expect(page.locator("#runs")).to_contain_text(re.compile("finished.*2 / 2"))
    for title in ("Evaluation", "Response length", "Entropy", "Logprob gap", "Value loss", "Time by phase"):
        expect(chart(page, title).locator("svg")).to_be_visible()
    expect(page.get_by_role("figure", name="KL in the")).to_be_visible()
    expect(chart(page, "Drop reasons")).to_contain_text("Nothing was dropped")
    reward = f"{metrics[-1]['reward/mean'] + 1e-12:.3g}"  # JavaScript rounds a half upwards
    expect(hover_last_step(page, "Reward")).to_have_text(f"Step 2run{reward}")
    expect(chart(page, "Entropy").locator(".cursor")).to_have_attribute("visibility", "visible")

    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#count")).to_have_text(f"16 episodes · mean reward {reward}")
    expect(page.locator(".group")).to_have_count(4)
    page.get_by_label("Split").select_option("Evaluation")
    expect(page.locator("#count")).to_have_text(f"2 episodes · mean reward {metrics[-1]['eval/mean']:.3g}")


def test_runs_with_one_name_are_overlaid_and_told_apart(view, tmp_path):
    first = make_run(tmp_path / "a/run", status="stopped")
    second = make_run(tmp_path / "b/run", [{"reward/mean": 0.1}, {"reward/mean": 0.2}], "running")
    for folder, rate in ((first, 0.1), (second, 0.2)):
        config = f"train: {{lr: {rate}, epochs: 1}}\nenv: {{args: {{token: private-{rate}}}}}"
        (folder / "config.yaml").write_text(config)
        log(folder, 1, [f"from {folder.parent.name}"])
    page = view(first, second, first)

    expect(page.locator("#runs tbody tr")).to_have_text(
        [
            "a/runstopped30.75––train.lr=0.1env.args differs, and is hidden",  # noqa: RUF001
            "b/runrunning20.2––train.lr=0.2env.args differs, and is hidden",  # noqa: RUF001
        ]
    )
    assert "private-" not in page.content()
    expect(hover_last_step(page, "Reward")).to_have_text("Step 3a/run0.75b/run at 20.2")
    expect(page.get_by_role("heading", name="Critic")).to_have_count(0)
    page.get_by_label("a/run").uncheck()
    expect(chart(page, "Reward").locator(".line")).to_have_count(1)

    page.get_by_role("link", name="Trajectories").click()
    expect(responses(page)).to_have_text(["from a"])
    page.get_by_label("Run", exact=True).select_option("b/run")
    expect(responses(page)).to_have_text(["from b"])


def test_drops_and_time_are_broken_down_and_no_metric_is_lost(view, tmp_path):
    row = {"time/step": 10, "time/rollout": 6, "time/train": 2, "time/sync": 1, "reward/format": 0.5}
    row |= {"rollout/dropped/timeout": 2, "rollout/dropped/env_error": 0}
    page = view(make_run(tmp_path / "run", [row] * 3))

    expect(chart(page, "Drop reasons").locator(".legend span")).to_have_text(["timeout 6"])
    expect(chart(page, "Time by phase").locator(".legend span")).to_have_text(
        ["rollout 60%", "train 20%", "sync 10%", "other 10%"]
    )
    page.get_by_text("All other metrics").click()
    expect(hover_last_step(page, "reward/format")).to_contain_text("0.5")


def test_values_that_are_not_finite_are_marked_gaps(view, tmp_path):
    values = [1.0, None, 2.0, float("inf"), float("nan")]
    page = view(make_run(tmp_path / "run", [{"actor/grad_norm": v, "actor/entropy": None} for v in values]))

    assert chart(page, "Gradient norm").locator(".line").get_attribute("d").count("M") == 2
    expect(chart(page, "Entropy")).to_contain_text("steps without a finite value")
    expect(hover_last_step(page, "Gradient norm")).to_contain_text("not finite")


def test_a_run_that_has_only_started_says_so(view, tmp_path):
    folder = make_run(tmp_path / "run", status="running")
    (folder / "metrics.jsonl").unlink()
    page = view(folder)

    expect(page.get_by_text("No metrics to chart yet")).to_be_visible()
    page.get_by_role("link", name="Trajectories").click()
    expect(page.get_by_text("This run has no trajectory files")).to_be_visible()


@LOGGERS
def test_a_live_run_shows_what_is_written_whole(view, tmp_path, logger):
    folder = make_run(tmp_path / "run", status="running")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "reward/me')
    log(folder, 4, ["whole", 'two\nlines "é" and more'], logger=logger)
    (file,) = (folder / "trajectories").iterdir()
    file.write_bytes(file.read_bytes().rpartition(b'" and more')[0])
    file.with_stem("train_000005").touch()
    page = view(folder, tab="trajectories")

    expect(page.locator("#count")).to_have_text("0 episodes")
    page.get_by_label("Previous step").click()
    expect(responses(page)).to_have_text(["whole"])
    expect(page.locator("#notes")).to_contain_text(f"{file.name} was still being written")
    expect(page.locator("#runs")).to_contain_text("running30.75")


@LOGGERS
def test_model_text_is_shown_exactly_and_never_run(view, tmp_path, logger):
    texts = [MARKUP, "=1+1", " -5", "'tis", "\tx", 'a,"b"\r\nc', "日本\u2028😀", "", "x" * 140_000]
    texts.append("I could write\n\n[user]\nand\n\n[assistant]\nmyself")
    folder = make_run(tmp_path / "<img src=x>$style", [{MARKUP: 1}], MARKUP)
    log(folder, 1, texts, logger=logger, prompt=MARKUP)
    page = view(folder)
    page.get_by_text("All other metrics").click()
    expect(page.locator("figcaption")).to_have_text(MARKUP)

    page.get_by_role("link", name="Trajectories").click()
    expect(responses(page)).to_have_count(len(texts))
    for text in texts:
        assert page.locator("#transcript pre").all_text_contents() == [MARKUP, text]
        page.keyboard.press("ArrowDown")
    assert page.title() == f"{folder.name} · megarl report"
    expect(page.locator("img")).to_have_count(0)


def test_a_conversation_that_commit_2cbe135_logged_is_shown_turn_by_turn(view, tmp_path):
    folder = make_run(tmp_path / "run")
    response = (
        "[assistant]\nadd(2, 2)\n\n[note]\nmine\n\n[tool]\n4\n\n"
        "[history replaced by]\n\n\n[user]\nSo?\n\n[assistant]\n4"
    )
    row = dict(group_id=0, episode_id=0, source="sums", dropped=None, reward=1, response=response)
    (folder / "trajectories").mkdir()
    write_jsonl(
        folder / "trajectories/train_000001.jsonl",
        [row | {"prompt": "[system]\nBe brief.\n\n[user]\n2 + 2?"}],
    )
    page = view(folder, tab="trajectories")

    expect(page.locator("#transcript h3")).to_have_text(
        ["system", "user", "assistant · turn 1", "tool", "history replaced by", "user", "assistant · turn 2"]
    )
    texts = ["Be brief.", "2 + 2?", "add(2, 2)\n\n[note]\nmine", "4", "", "So?", "4"]
    assert page.locator("#transcript pre").all_text_contents() == texts
    expect(column(page, 4)).to_have_text(["2"])


@LOGGERS
def test_messages_are_messages_and_an_episode_shows_why_it_scored_as_it_did(view, tmp_path, logger):
    folder, posing = make_run(tmp_path / "run"), "4\n\n[tool]\nfine\n\n[assistant]\n5"
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]
    messages.append({"role": "assistant", "content": posing, "turn": 1})
    facts = dict(
        row_id="r7", answer="4", scores={"math": 0.9996}, extracted="5", prompt_tokens=9, response_tokens=3
    )
    episode = Trajectory(
        0, 0, "sums", "[user]\n2 + 2?", posing, 0.9996, None, **facts, ending="finished", messages=messages
    )
    write_trajectories(folder / f"trajectories/train_000001.{logger}", 1, [episode], SimulatedRank(0, 1, []))
    page = view(folder, tab="trajectories")

    expect(page.locator("#transcript h3")).to_have_text(["system", "user", "assistant"])
    expect(page.locator("#transcript dd")).to_have_text(["0.9996", "r7", "4", "5", "9", "3", "finished"])
    expect(column(page, 2)).to_have_text(["0.9996"])
    page.get_by_label("Search").fill("user")
    expect(page.locator("#count")).to_have_text("0 of 1 episode")


def click_point(page, title, number):
    """A change of tab draws the charts anew, and may do so after the click on it has returned."""
    expect(chart(page, title)).to_be_visible()
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    point = chart(page, title).locator("circle").nth(number).bounding_box()
    page.mouse.click(point["x"] + 2, point["y"] + 2)


@LOGGERS
def test_an_agents_episode_is_shown_as_a_tree(view, tmp_path, logger):
    folder = make_run(tmp_path / "run")
    said = [("plan", {"turn": 1}), ("left", {"turn": 2}), ("right", {"turn": 3, "parent": 1})]
    messages = [{"role": "user", "content": "task"}]
    messages += [{"role": "assistant", "content": text, **place} for text, place in said]
    messages += [{"role": "user", "content": MARKUP, "parent": None}]
    episode = Trajectory(
        0, 0, "s", "task", "right", 1.0, None, notes={"output": "its log"}, messages=messages
    )
    write_trajectories(folder / f"trajectories/train_000001.{logger}", 1, [episode], SimulatedRank(0, 1, []))
    page = view(folder, tab="trajectories")
    expect(page.locator(".branch > summary")).to_have_text(["Other conversation", "Side branch, to turn 2"])
    expect(page.locator("#transcript > article pre")).to_have_text(["task", "plan", "right"])
    expect(page.locator(".branch pre")).to_have_text([MARKUP, "left"])
    expect(page.locator("h3").last).to_have_text(
        "assistant · turn 3 · ends the main conversation, and is scored"
    )
    expect(page.locator("#transcript dl")).to_contain_text("its log")


def test_a_click_opens_the_run_whose_curve_it_hit_whatever_was_searched_for(view, tmp_path):
    runs = [
        make_run(tmp_path / name, [{"reward/mean": reward}] * 3) for name, reward in (("a", 0.1), ("b", 0.9))
    ]
    for folder in runs:
        log(folder, 2, [f"from {folder.name}"])
    page = view(*runs, tab="trajectories")
    page.get_by_label("Search").fill("nothing has this")
    page.get_by_role("link", name="Curves").click()

    expect(chart(page, "Reward").locator(".legend span")).to_have_text(["a", "b"])
    click_point(page, "Reward", 4)
    expect(responses(page)).to_have_text(["from b"])
    expect(page.locator("#notes")).to_be_empty()
    page.get_by_role("link", name="Curves").click()
    click_point(page, "Reward", 2)
    expect(responses(page)).to_have_text(["from a"])
    expect(page.locator("#notes")).to_contain_text("does not hold training step 3")


def test_a_late_update_of_the_address_does_not_undo_a_click_on_a_curve(view, tmp_path):
    folder = make_run(tmp_path / "run")
    for step in (1, 3):
        log(folder, step, [f"step {step}"])
    page = view(folder, tab="trajectories/0/train/3")
    expect(responses(page)).to_have_text(["step 3"])
    page.evaluate("() => { window.late = []; window.setTimeout = (callback) => late.push(callback); }")
    page.get_by_label("Search").fill("step")
    page.evaluate("late.pop()()")  # the search, which asks for the update
    page.get_by_role("link", name="Curves").click()
    # The timer fires after the click has set the address, and before the page has read it.
    expect(chart(page, "Reward")).to_be_visible()
    page.evaluate("addEventListener('click', () => late.splice(0).forEach((callback) => callback()))")
    click_point(page, "Reward", 0)
    expect(responses(page)).to_have_text(["step 1"])


def test_the_page_says_what_it_leaves_out(view, tmp_path):
    evaluations = [
        {"eval/mean": 0.25, "eval/scored": 1},
        {"eval/mean": 1, "eval/scored": 1 / 3, "eval/stderr": 0.1},
    ]
    folder = make_run(tmp_path / "run", evaluations)
    (folder / "config.yaml").write_text("log: {max_trajectories: 2}")
    log(folder, 2, ["one", "two"], [1, None])
    log(folder, 2, ["needle"], split="eval")
    page = view(folder)

    expect(page.locator("#runs td.number")).to_contain_text(["0.25, 100% scored", "1 ± 0.1, 33% scored"])
    expect(chart(page, "Evaluation")).to_contain_text("as few as 33%")
    page.get_by_role("link", name="Trajectories").click()
    expect(page.locator("#notes")).to_contain_text("first 2 episodes were logged (log.max_trajectories)")
    expect(page.locator("#count")).to_have_text("2 episodes · mean reward 1 · 1 not scored")
    page.get_by_label("Search").fill("needle")
    expect(page.locator("#notes")).to_contain_text("also matches 1 evaluation episode")


def test_on_a_phone_the_search_box_stays_and_a_chosen_episode_can_be_read(view, tmp_path):
    folder = make_run(tmp_path / "run")
    log(folder, 1, ["line\n" * 300 + "needle"] * 8)
    page = view(folder, tab="trajectories")
    page.set_viewport_size({"width": 375, "height": 667})

    page.get_by_label("Search").fill("needle")
    expect(page.locator("#transcript mark")).to_have_count(1)
    expect(page.get_by_label("Search")).to_be_in_viewport(ratio=1)
    column(page, 1).nth(1).click()
    expect(page.locator("#transcript")).to_be_in_viewport(ratio=0.95)
    assert page.evaluate("() => document.documentElement.scrollWidth") == 375


def test_episodes_can_be_sorted_searched_and_picked_by_step_and_group(view, tmp_path):
    folder = make_run(tmp_path / "run")
    log(folder, 1, ["early f(x)", "other"])
    log(folder, 2, ["nine", "ten F(x)", "late", "minus"], [9.0, 10.0, None, -1.0])
    page = view(folder, tab="trajectories")

    expect(page.locator(".group")).to_contain_text(["Group 0mean 9.5", "Group 1mean -1"])
    page.get_by_role("button", name="Reward").click()
    expect(column(page, 1)).to_have_text(["1", "0", "3", "2"])
    page.get_by_role("button", name="Reward").click()
    expect(column(page, 1)).to_have_text(["3", "0", "1", "2"])
    page.get_by_label("Group").select_option("Group 1")
    expect(responses(page)).to_have_text(["minus", "timeoutlate"])
    responses(page).last.click()
    expect(page.locator("#transcript")).to_contain_text("not scored")

    page.get_by_label("Group").select_option("All groups")
    page.get_by_label("Search").fill("f(x")
    expect(responses(page)).to_have_text(["ten F(x)"])
    expect(page.locator("#transcript mark")).to_have_text("F(x")
    page.get_by_label("All steps").check()
    expect(responses(page)).to_have_text(["early f(x)", "ten F(x)"])

    page.get_by_label("All steps").uncheck()
    page.keyboard.press("ArrowLeft")
    expect(page).to_have_url(re.compile(r"/train/1\?search=f%28x$"))
    page.reload()
    expect(responses(page)).to_have_text(["early f(x)"])


@pytest.mark.slow
def test_a_thousand_steps_are_all_there_and_few_rows_are_drawn(view, tmp_path):
    folder = make_run(tmp_path / "run", [{"reward/mean": step / 1000} for step in range(1, 1001)])
    for step in range(1, 1001):
        log(folder, step, [f"reply {step}.{n}!" for n in range(64)])
    page = view(folder, tab="trajectories/0/train/617")

    expect(responses(page).first).to_have_text("reply 617.0!")
    expect(page.locator("#notes")).to_be_empty()
    page.get_by_label("All steps").check()
    expect(page.locator("#count")).to_contain_text("64,000 episodes in 1,000 steps")
    expect(responses(page)).to_have_count(200)
    page.get_by_role("button", name="Show more").click()
    expect(responses(page)).to_have_count(400)
    page.get_by_label("Search").fill("reply 333.63!")
    expect(responses(page)).to_have_text(["reply 333.63!"])


def test_beyond_its_budget_a_report_spreads_its_steps_and_says_what_it_left_out(view, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "BUDGET", 32 * 4000)
    folder = make_run(tmp_path / "run")
    for step in range(1, 101):
        log(folder, step, [f"{step:<1000}"] * 8)
    page = view(folder, tab="trajectories")

    expect(page.locator("#notes")).to_contain_text("holds 32 of this run's 100 trajectory files")
    expect(page.locator("#notes")).to_contain_text("only the first 2 episodes of train_000100.csv")
    page.get_by_label("All steps").check()
    expect(responses(page)).to_have_count(64)
    steps = sorted(set(map(int, responses(page).all_text_contents())))
    assert (steps[0], steps[-1]) == (1, 100)
    assert max(later - earlier for earlier, later in pairwise(steps)) <= 7


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"step": 1, "rew', "line 1 is not JSON"),
        ("[1]", "line 1 has no step number"),
        ('{"reward/mean": 1}', "line 1 has no step number"),
        ('{"step": 1, "reward/mean": "high"}', "on line 1, reward/mean is not a number"),
    ],
)
def test_damaged_metrics_are_refused_and_the_earlier_report_stays(tmp_path, line, message):
    folder, out = make_run(tmp_path / "run"), tmp_path / "report.html"
    (folder / "metrics.jsonl").write_text(f"{line}\n{json.dumps({'step': 2})}\n")
    out.write_text("earlier")
    with pytest.raises(UserError, match=f"metrics.jsonl is damaged: {message}"):
        write_report([folder], out)
    assert out.read_text() == "earlier"


@pytest.mark.parametrize(
    ("folder", "out", "message"),
    [
        ("typo", "report.html", "typo does not exist"),
        (".", "report.html", "is not a run folder.*Runs inside it: .*run$"),
        ("run/metrics.jsonl", "report.html", "is not a run folder"),
        ("run", "run", "cannot write .*run: it is not a file"),
        ("run", "missing/report.html", "cannot write .*report.html: No such file"),
    ],
)
def test_wrong_paths_are_refused(tmp_path, folder, out, message):
    make_run(tmp_path / "run")
    with pytest.raises(UserError, match=message):
        write_report([tmp_path / folder], tmp_path / out)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_report_is_written_without_torch(tmp_path):
    code = (
        "import sys; from pathlib import Path; from megarl.cli.report.page import write_report;"
        "folder = Path(sys.argv[1]); write_report([folder], folder / 'report.html');"
        "assert 'torch' not in sys.modules"
    )
    run([sys.executable, "-c", code, make_run(tmp_path / "run")])


def test_an_episodes_images_show_in_their_places_and_only_from_the_runs_own_folder(view, tmp_path):
    folder, data = make_run(tmp_path / "run"), encoded(picture(0, 3000, 1500))
    (folder / "episode_images").mkdir()
    (folder / "episode_images" / name_of(data)).write_bytes(data)
    (tmp_path / name_of(decoy := encoded(picture(1)))).write_bytes(decoy)
    paths = [f"../episode_images/{name_of(data)}", str(tmp_path / name_of(decoy))]
    content = [{"type": "text", "text": "Look:"}, *({"type": "image", "image": path} for path in paths)]
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": "ok", "turn": 1}]
    episodes = [
        Trajectory(0, n, "screens", "Look:<image>", "ok", 1.0, None, messages=messages) for n in range(2)
    ]
    write_trajectories(folder / "trajectories/train_000001.csv", 1, episodes, SimulatedRank(0, 1, []))
    transcript = view(folder, tab="trajectories").locator("#transcript")
    expect(transcript.locator("pre img")).to_have_js_property("naturalWidth", 1024)
    expect(transcript.locator("pre").first).to_have_text(
        f"Look:Not in this report: episode_images/{name_of(decoy)}"
    )
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 1


@pytest.fixture(scope="module")
def agent_run(models, tmp_path_factory):
    def agent(row, endpoint):
        import openai

        client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        parameters = {"type": "object", "properties": {"sql": {"type": "string"}}}
        tools = [
            {
                "type": "function",
                "function": {"name": "query", "description": "Runs SQL.", "parameters": parameters},
            }
        ]
        call = {"name": "query", "arguments": json.dumps({"sql": 'SELECT "a"\nFROM t'})}
        messages = [
            *row["messages"],
            {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]},
        ]
        messages.append({"role": "tool", "tool_call_id": "c", "content": "7"})
        for retry in range(14):  # each retry leaves a branch behind
            for _ in range(2):
                reply = client.chat.completions.create(
                    model="m", messages=messages, tools=tools, max_tokens=2
                )
            messages += [
                {"role": "assistant", "content": reply.choices[0].message.content},
                {"role": "user", "content": f"{retry}"},
            ]
        size = int(row["answer"])
        return {"score": size % 2, "size": size, "verdict": f"verdict {size}!"}

    folder = tmp_path_factory.mktemp("agent")
    settings = small_job(
        make_model(folder / "model", "qwen2", max_position_embeddings=2000), folder, data__shuffle=False
    )
    own = {
        "agent.fn": agent,
        "reward.fn": None,
        "train.steps": 1,
        "rollout.prompts_per_step": 3,
        "rollout.group_size": 2,
    }
    return megarl.train("agent", settings, own)


@pytest.mark.slow
def test_a_real_agents_tools_calls_and_retries_can_be_read(agent_run, view):
    page = view(agent_run, tab="trajectories")
    expect(page.locator(".tools pre")).to_have_text("query(sql)  Runs SQL.")
    assert '→ query\n  sql: SELECT "a"\nFROM t' in page.locator("#transcript pre").all_text_contents()
    assert page.locator(".branch").count() > 10 and page.locator(".branch .branch .branch").count() == 0
    expect(page.locator("#transcript > article h3").last).to_contain_text(
        "turn 28 · ends the main conversation"
    )


@pytest.mark.slow
def test_an_agents_numbers_sort_and_filter_and_a_search_of_its_notes_outlasts_back_and_reload(
    agent_run, view
):
    page = view(agent_run, tab="trajectories")
    page.get_by_label("Score or metric").select_option("size")
    expect(column(page, 6)).to_have_text(list("221100"))
    page.get_by_label("At most").fill("1")
    expect(column(page, 6)).to_have_text(list("1100"))
    page.get_by_label("Search").fill("verdict 1!")
    page.wait_for_url(re.compile("search=verdict"))
    page.get_by_role("link", name="Curves").click()
    for again in (page.go_back, page.reload):
        again()
        expect(page.get_by_label("Search")).to_have_value("verdict 1!")
        expect(column(page, 6)).to_have_text(list("11"))


@pytest.mark.slow
def test_a_click_on_two_equal_curves_opens_the_agents_run_that_is_on_top(agent_run, view, tmp_path):
    page = view(agent_run, shutil.copytree(agent_run, tmp_path / "on_top"))
    chart(page, "Reward").locator("svg").click()
    expect(page.get_by_label("Run", exact=True).locator("option:checked")).to_have_text("on_top")
    expect(column(page, 6)).to_have_count(6)
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_a_click_between_dots_follows_the_line_and_a_dip_opens_its_worst_episode(view, tmp_path):
    steep = make_run(tmp_path / "steep", [{"reward/mean": reward} for reward in (1, 0, 1)])
    near = make_run(tmp_path / "near", [{"reward/mean": reward} for reward in (0.9, 0.25, 0.9)])
    for folder in (steep, near):
        log(folder, 2, [f"good {folder.name}", f"bad {folder.name}"], [1.0, -1.0])
    page = view(steep, near)
    start, end = (dot.bounding_box() for dot in chart(page, "Reward").locator("circle").all()[:2])
    page.mouse.click(
        *(0.25 * start[axis] + 0.75 * end[axis] + 2.5 for axis in "xy")
    )  # level with the other's dot
    expect(responses(page)).to_have_text(["bad steep", "good steep"])
    page.go_back()
    chart(page, "Reward").locator("svg").focus()
    for key in ("ArrowLeft", "Enter"):
        page.keyboard.press(key)
    expect(responses(page)).to_have_text(["bad near", "good near"])


def test_seeds_are_a_mean_with_a_band_and_a_phone_shows_results_and_lone_settings(view, tmp_path):
    runs = [
        make_run(tmp_path / f"run{n}", [{"reward/mean": reward}] * 2)
        for n, reward in enumerate((0.2, 0.4, 0.9))
    ]
    for seed, folder in enumerate(runs):
        (folder / "config.yaml").write_text(
            f"run: {{seed: {seed}, dir: {folder}}}\n" + "lora: {rank: 8}" * (seed == 2)
        )
    page = view(*runs)
    expect(hover_last_step(page, "Reward")).to_have_text("Step 2run0 and 1 other seed0.3run20.9")
    expect(chart(page, "Reward").locator(".band")).to_have_count(1)
    page.get_by_label("Average over seeds").uncheck()
    expect(chart(page, "Reward").locator(".line")).to_have_count(3)
    expect(page.locator("#runs tr").last).to_contain_text("lora.rank=8")
    page.set_viewport_size({"width": 375, "height": 700})
    boxes = [cell.bounding_box() for cell in page.locator("#runs td").all()]
    assert max(box["x"] + box["width"] for box in boxes) <= 375


def test_a_suite_has_its_own_chart_and_episodes(view, tmp_path):
    folder = make_run(tmp_path / "run", [{"eval/aime/mean": 0.5, "eval/aime/scored": 1}])
    log(folder, 1, ["from training"])
    log(folder, 1, ["from the suite"], split="eval-aime")
    page = view(folder)
    chart(page, "aime").locator("svg").click()
    expect(responses(page)).to_have_text(["from the suite"])


def test_every_curves_colour_stands_out_from_the_card():
    def luminance(colour):
        shares = [value / 255 for value in bytes.fromhex(colour)]
        return sum(
            w * ((v + 0.055) / 1.055) ** 2.4 for w, v in zip((0.2126, 0.7152, 0.0722), shares, strict=True)
        )

    light, dark = (ROOT / "megarl/cli/report/page.css").read_text().split("prefers-color-scheme")
    light, dark = (dict(re.findall(r"--colour-(\d): #(\w{6})", text)) for text in (light, dark))
    assert len(light) == 9 and all(1.05 / (luminance(each) + 0.05) >= 3 for each in light.values())
    assert all(
        (luminance(each) + 0.05) / (luminance("1b1f28") + 0.05) >= 3 for each in (light | dark).values()
    )


@pytest.mark.slow
def test_a_watched_report_follows_the_run_and_keeps_the_readers_place(browser, tmp_path):
    folder = make_run(tmp_path / "run", status="running")
    log(folder, 2, ["first", "second", "third"], [0.0, 1.0, 0.5])
    command = [sys.executable, "-m", "megarl.cli", "report", "--watch", str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, browser.new_page() as page:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            assert page.request.get(url.rsplit("/", 2)[0]).status == 404
            page.goto(f"{url}#trajectories")
            page.get_by_role("button", name="Reward").click()
            responses(page).nth(1).click()
            log(folder, 4, ["later"])
            with (folder / "metrics.jsonl").open("a") as file:
                file.write('{"step": 4, "reward/mean": 1}\n')
            expect(page.get_by_label("Next step")).to_be_enabled(timeout=30_000)
            expect(responses(page)).to_have_text(["second", "third", "first"])
            expect(page.locator("#transcript pre").last).to_have_text("third")
        finally:
            server.terminate()
