"""Tiny vision-language checkpoints with their processors, pictures, and saved rollouts that hold them."""

import copy
import json
import random
from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import oracle, tiny
from tests.support.pictures import picture

SPECIAL = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
SPECIAL += ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
START, PAD, END, VIDEO, IMAGE = range(100, 105)
VOCAB = 109
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "</s>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
QWEN_TOWER = dict(
    depth=3,
    hidden_size=16,
    intermediate_size=24,
    num_heads=2,
    patch_size=4,
    out_hidden_size=32,
    num_position_embeddings=16,
    initializer_range=0.1,
)
QWEN_PROCESSOR = dict(
    image_processor_type="Qwen2VLImageProcessorFast",
    processor_class="Qwen3VLProcessor",
    size=dict(shortest_edge=128, longest_edge=1536),  # 2 to 24 tokens of 8 x 8 pixels
    patch_size=4,
    temporal_patch_size=2,
    merge_size=2,
    image_mean=[0.5] * 3,
    image_std=[0.5] * 3,
)
QWEN_IDS = dict(
    image_token_id=PAD, video_token_id=VIDEO, vision_start_token_id=START, vision_end_token_id=END
)
ROPE = dict(rope_type="default", rope_theta=30.0, mrope_section=[4, 2, 2], mrope_interleaved=True)
DELTA_ROPE = dict(ROPE, mrope_section=[2, 1, 1], partial_rotary_factor=0.5)
DEEPSTACK = dict(QWEN_TOWER, deepstack_visual_indexes=[0, 1])
KINDS = {
    "qwen3_vl": (
        dict(head_dim=16, rope_parameters=ROPE),
        DEEPSTACK,
        dict(QWEN_IDS, tie_word_embeddings=True),
    ),
    "qwen3_vl_moe": (
        dict(tiny.EXPERTS, head_dim=16, rope_parameters=ROPE),
        dict(QWEN_TOWER, deepstack_visual_indexes=[0, 1, 2]),
        QWEN_IDS,
    ),
    "qwen3_5": (dict(tiny.DELTA_NET, rope_parameters=DELTA_ROPE), QWEN_TOWER, QWEN_IDS),
    "qwen3_5_moe": (dict(tiny.KINDS["qwen3_5_moe"][1], rope_parameters=DELTA_ROPE), QWEN_TOWER, QWEN_IDS),
    "idefics3": (
        dict(model_type="llama"),
        dict(
            num_hidden_layers=2,
            hidden_size=16,
            intermediate_size=24,
            num_attention_heads=2,
            image_size=16,
            patch_size=4,
            initializer_range=0.1,
        ),
        dict(image_token_id=IMAGE, scale_factor=2, pad_token_id=None),
    ),
}
IDEFICS_PROCESSOR = dict(
    image_processor_type="Idefics3ImageProcessor",
    processor_class="Idefics3Processor",
    size=dict(longest_edge=32),
    max_image_size=dict(longest_edge=16),
)


def make_model(folder, kind, seed=0, **changes):
    text, tower, outer = copy.deepcopy(KINDS[kind])
    is_tied = outer.setdefault("tie_word_embeddings", False)
    text = (
        tiny.BASE | text | dict(vocab_size=VOCAB, max_position_embeddings=1024, tie_word_embeddings=is_tied)
    )
    tower |= {"out_hidden_size": changes["hidden_size"]} if "hidden_size" in changes else {}
    config = transformers.AutoConfig.for_model(kind, text_config=text | changes, vision_config=tower, **outer)
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-4, 2, len(parameter))
        elif parameter.dim() == 1 or "connector" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = [tiny.EOS, tiny.END]
    model.save_pretrained(folder)
    if kind == "qwen3_vl_moe":  # as published, each expert is [inputs, outputs]
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        tensors |= {
            name: p.data.mT.contiguous() for name, p in model.named_parameters() if ".experts." in name
        }
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    is_idefics = kind == "idefics3"
    write_tokenizer(folder, "<image>" if is_idefics else "".join(SPECIAL[:3]))
    processor = IDEFICS_PROCESSOR if is_idefics else QWEN_PROCESSOR
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    if is_idefics:
        (folder / "processor_config.json").write_text(json.dumps(dict(image_seq_len=4)))
    return folder


def write_tokenizer(folder, mark):
    tokenizer = tiny.make_tokenizer(TEMPLATE.replace("MARK", mark))
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"  # without this class, it would load as Qwen's
    path.write_text(
        json.dumps(json.loads(path.read_text()) | dict(tokenizer_class="PreTrainedTokenizerFast"))
    )


class SeeingModels:
    """`models["qwen3_vl"]` is a folder, made on first use."""

    def __init__(self, root):
        self.root = root

    def __getitem__(self, kind):
        folder = self.root / kind
        return folder if folder.exists() else make_model(folder, kind)


@cache
def _tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


def image_ids(model, image):
    """The tokens for one image, by transformers' own processors."""
    processor = oracle.image_processor(model)
    if "Idefics" not in type(processor).__name__:
        return [START, *[PAD] * (int(processor([image])["image_grid_thw"][0].prod()) // 4), END]
    whole = transformers.Idefics3Processor(processor, _tokenizer(model), image_seq_len=4)
    return list(whole(images=[[image]], text=["<image>"], add_special_tokens=False)["input_ids"][0])


def write_rollouts(model, folder):
    """Two steps. Their rows have images of several sizes, equal tokens with other pixels, no image, an image
    in a later turn, one image twice, and a sampled placeholder. The first step's last group is text alone and
    large, so under DP one rank has no image.
    """
    folder.mkdir(parents=True)
    sizes = {"a": (24, 16), "b": (24, 16), "tall": (17, 41), "large": (70, 45)}
    pictures = {name: picture(seed, *size) for seed, (name, size) in enumerate(sizes.items())}
    for name, image in pictures.items():
        image.save(folder / f"{name}.png")
    placeholder = IMAGE if model.name == "idefics3" else PAD

    def row(rng, group, episode, *turns):
        """Each turn is its context, as ids and pictures' names, and its reply."""
        ids, labels, images = [], [], []
        for context, reply in turns:
            for item in context:
                added = image_ids(model, pictures[item]) if isinstance(item, str) else [item]
                if isinstance(item, str):
                    images.append(dict(path=f"{item}.png", offset=len(ids) + added.index(placeholder)))
                ids, labels = ids + added, labels + [-100] * len(added)
            ids, labels = ids + reply, labels + reply
        rewards = [0.0] * (len(ids) - 2) + [rng.random()]
        made = dict(group_id=group, episode_id=episode, first_turn=0, input_ids=ids[:-1], labels=labels[1:])
        return made | dict(rollout_logprobs=[-1.0] * len(rewards), rewards=rewards, images=images)

    def step(seed):
        rng = random.Random(seed)

        def text(length):
            return [rng.randrange(3, 100) for _ in range(length)]

        system, question, first_reply = text(3), text(2), text(3)
        asked = {name: [*system, name, *question] for name in pictures}
        groups = [
            [[(asked["a"], text(4))], [(asked["a"], [7, placeholder, 8])], [(asked["b"], text(3))]],
            [
                [(asked["tall"], first_reply), ([5, "large", 6], text(3))],
                [(asked["tall"], first_reply), ([5, "a", "a", 6], [placeholder, 9])],
                [(asked["tall"], [placeholder, 4]), (["b", 6], text(2))],
            ],
            [[(system + text(4 if seed else 24), text(3))] for _ in range(3 if seed else 12)],
        ]
        episodes = [(group, turns) for group, members in enumerate(groups) for turns in members]
        return [row(rng, group, number, *turns) for number, (group, turns) in enumerate(episodes)]

    return oracle.write_rollouts(folder, step(0), step(1))


def trained_as_stored(source, tensors, like):
    """Our tensors under the checkpoint's keys, and with experts in the orientation of those in `like`."""
    arranged = dict(source.form.arrange(tensors.items()))
    return {key: t if t.shape == like[key].shape else t.mT for key, t in arranged.items()}
