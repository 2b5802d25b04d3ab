"""Images in the requests of all three APIs, through the vendors' own clients."""

import base64
import copy
import gc
from contextlib import closing, contextmanager
from pathlib import Path

import anthropic
import openai
import pytest

from megarl.chat.message import ImageSource, Message
from megarl.images import name_of
from megarl.models.pretrained import Pretrained
from megarl.vision import files
from megarl.vision.families import open_vision
from megarl.vision.loading import ImageStore
from tests.support.agents import serving
from tests.support.pictures import encoded, picture

A, B = encoded(picture(0)), encoded(picture(1, 16, 40), "JPEG")


def as_text(data):
    return base64.b64encode(data).decode()


def url_of(data):
    return f"data:image/png;base64,{as_text(data)}"


@pytest.fixture
def images(seeing_models):
    source = Pretrained(str(seeing_models["qwen3_vl"]))
    with closing(ImageStore(open_vision(source, {}))) as store:
        store.tokenizer = source.tokenizer
        yield store


@contextmanager
def seeing(images):
    with serving("one", "two", tokenizer=images.tokenizer, images=images) as served:
        yield served


def chat_completions(served):
    def message(role, data):
        image = {"type": "image_url", "image_url": {"url": url_of(data), "detail": "high"}}
        return {"role": role, "content": [{"type": "text", "text": "see"}, image]}

    first = served.say(message("user", A))
    served.say(message("user", A), first, message("tool", B) | {"tool_call_id": "1"})


def responses(served):
    def content(data):
        return [{"type": "input_text", "text": "see"}, {"type": "input_image", "image_url": url_of(data)}]

    create = served.openai().responses.create
    first = create(model="m", input=[{"role": "user", "content": content(A)}])
    result = {"type": "function_call_output", "call_id": "1", "output": content(B)}
    create(model="m", previous_response_id=first.id, input=[result])


def messages(served):
    def content(data):
        source = {"type": "base64", "media_type": "image/png", "data": as_text(data)}
        return [{"type": "text", "text": "see"}, {"type": "image", "source": source}]

    client, asked = served.anthropic().messages, [{"role": "user", "content": content(A)}]
    first = client.create(model="m", max_tokens=9, messages=asked)
    assert client.count_tokens(model="m", messages=asked).input_tokens == first.usage.input_tokens == 16
    result = {"type": "tool_result", "tool_use_id": "1", "content": content(B)}
    later = [{"role": "assistant", "content": first.content[0].text}, {"role": "user", "content": [result]}]
    client.create(model="m", max_tokens=9, messages=[*asked, *later])


@pytest.mark.parametrize("play", [chat_completions, responses, messages])
def test_a_prompts_image_and_a_tool_results_make_one_sample_and_are_decoded_once(images, play, monkeypatch):
    checked = []
    monkeypatch.setattr(files, "checked", lambda *given, f=files.checked: checked.append(1) or f(*given))
    with seeing(images) as served:
        play(served)
        (sample,) = served.samples()
    first, second = ("<|vision_start|>" + "<|image_pad|>" * count + "<|vision_end|>" for count in (6, 10))
    assert images.tokenizer.decode(sample.input_ids) == f"u:see{first}</s>a:one</s>t:see{second}</s>a:two"
    assert [(each.image.name, each.offset) for each in sample.images] == [(name_of(A), 6), (name_of(B), 26)]
    assert len(checked) == 2


def test_the_same_words_with_another_image_begin_another_branch(images):
    with seeing(images) as served:
        for data in (A, encoded(picture(2))):
            served.say(
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url_of(data)}}]}
            )
        first, second = served.samples()
    assert (first.input_ids[:12] == second.input_ids[:12]).all() and first.images != second.images


def test_a_request_opens_no_file_and_no_url_and_a_bad_image_is_an_error_for_that_request(images, tmp_path):
    (decoy := tmp_path / "decoy.png").write_bytes(A)
    refused = {
        str(decoy): "opens no file or URL",
        decoy.as_uri(): "opens no file or URL",
        "http://127.0.0.1:9/a.png": "opens no file or URL",
        url_of(A[:80]): "is damaged",
        url_of(b"GIF89a"): "not a PNG, JPEG or WebP",
    }
    with seeing(images) as served:
        for url, problem in refused.items():
            for part in ({"type": "image_url", "image_url": {"url": url}}, {"type": "image", "path": url}):
                with pytest.raises(openai.BadRequestError, match=problem):
                    served.say({"role": "user", "content": [part]})
        part = {"type": "image_url", "image_url": {"url": url_of(A)}}
        with pytest.raises(openai.BadRequestError, match="the limit is 1,000"):
            served.say({"role": "user", "content": [part] * 1001})
        with pytest.raises(openai.BadRequestError, match="file_id"):
            content = [{"type": "input_image", "file_id": "file-1"}]
            served.openai().responses.create(model="m", input=[{"role": "user", "content": content}])
        with pytest.raises(anthropic.BadRequestError, match="opens no file or URL"):
            content = [{"type": "image", "source": {"type": "url", "url": decoy.as_uri()}}]
            served.anthropic().messages.create(
                model="m", max_tokens=9, messages=[{"role": "user", "content": content}]
            )
        assert (
            served.engine.requests == []
            and served.say({"role": "user", "content": [part]})["content"] == "one"
        )


def test_an_episodes_image_is_one_file_that_lasts_while_a_message_or_its_dict_does(images):
    given = [Message("user", (ImageSource(A), ImageSource(url_of(A))))]
    (message,) = images.for_episode(given)
    # From Python 3.12 on, a `Path` keeps the string that it is made from, and so would keep the file.
    as_dict, (path,) = message.as_dict(), {Path(copy.copy(image.path)) for image in message.images}
    del message
    gc.collect()
    assert path.read_bytes() == A
    del as_dict
    assert not path.exists()
