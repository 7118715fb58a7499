"""Small multimodal models with seeded weights, each with transformers' own processor."""

import transformers as hf
from safetensors.torch import load_file, save_file

from llm_parity.checkpoints.skeleton import quietly
from suites.architectures.seeded import byte_tokenizer, write
from suites.architectures.settings import settings_for
from suites.variants import built

_SIDE, _PATCH = 56, 14
_SQUARE = {"height": _SIDE, "width": _SIDE}
_TOWER = {"image_size": _SIDE, "patch_size": _PATCH, "num_hidden_layers": 2}
_GRIDS = [[_SIDE, 2 * _SIDE], [2 * _SIDE, _SIDE], [2 * _SIDE, 2 * _SIDE]]
_SECTIONS = {"mrope_section": [16, 24, 24]}
_QUARTER_ROTATED = {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25}
_TEMPLATE = (
    "{% for said in messages %}{{ said.role }}: {% if said.content is string %}{{ said.content }}{% else %}"
    "{% for part in said.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}"
    "{% endfor %}{% endif %};{% endfor %}assistant:"
)


def _tokenizer(*unnamed, **named):
    """Return it, and the ids of the named tokens by the keys that configs have for them."""
    tokenizer = byte_tokenizer(extra_special_tokens=named, pad_token="<end>")
    tokenizer.add_tokens(list(unnamed), special_tokens=True)
    return tokenizer, {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}


def _template(image):
    return {"chat_template": _TEMPLATE.replace("IMAGE", image)}


def _qwen(processor, videos, patch, rope=_SECTIONS, **tower):
    marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokenizer, ids = _tokenizer(**{f"{name}_token": f"<|{mark}|>" for name, mark in marks.items()})
    size = {"shortest_edge": 4 * patch**2, "longest_edge": 256 * patch**2}
    images, videos = (kind(patch_size=patch, size=dict(size)) for kind in (hf.Qwen2VLImageProcessor, videos))
    template = _template("<|vision_start|><|image_pad|><|vision_end|>")
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **rope}}
    settings = ids | {"vision_config": {"depth": 2, **tower}, "text_config": text}
    return processor(images, tokenizer, videos, **template), settings


def _qwen3(rope, **tower):
    rope = rope | {"mrope_interleaved": True}
    return _qwen(hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor, 16, rope, num_position_embeddings=64, **tower)


def _llava(processor=hf.LlavaProcessor, images=hf.CLIPImageProcessor, **tiling):
    tokenizer, ids = _tokenizer(image_token="<image>")
    images = images(size={"shortest_edge": _SIDE}, crop_size=_SQUARE, **tiling)
    options = {"patch_size": _PATCH, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    settings = {"image_token_index": ids["image_token_id"], "vision_config": _TOWER | {"num_hidden_layers": 3}}
    return processor(images, tokenizer, **options, **_template("<image>")), settings | tiling


def _llava_onevision():
    tokenizer, ids = _tokenizer(image_token="<image>", video_token="<video>")
    images = hf.LlavaOnevisionImageProcessor(size=_SQUARE, image_grid_pinpoints=_GRIDS)
    options = {"num_image_tokens": 16, "vision_feature_select_strategy": "full", **_template("<image>")}
    processor = hf.LlavaOnevisionProcessor(images, tokenizer, hf.LlavaOnevisionVideoProcessor(size=_SQUARE), **options)
    settings = {name.replace("_id", "_index"): value for name, value in ids.items()}
    return processor, settings | {"vision_config": _TOWER, "image_grid_pinpoints": _GRIDS}


def _idefics3():
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ("<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *places)
    tokenizer, ids = _tokenizer(*marks, image_token="<image>")
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 2 * _SIDE}, max_image_size={"longest_edge": _SIDE})
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, **_template("<image>"))
    return processor, ids | {"vision_config": _TOWER, "pad_token_id": 0}


def _mistral3():
    tokenizer, ids = _tokenizer("[IMG_BREAK]", "[IMG_END]", image_token="[IMG]")
    images = hf.PixtralImageProcessor(size={"longest_edge": 16 * _PATCH}, patch_size=_PATCH)
    processor = hf.PixtralProcessor(images, tokenizer, patch_size=_PATCH, spatial_merge_size=2, **_template("[IMG]"))
    return processor, {
        "image_token_index": ids["image_token_id"],
        "vision_config": _TOWER | {"image_size": 16 * _PATCH},
    }


def _gemma3():
    tokenizer, ids = _tokenizer(
        boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
    )
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks these up.
    images = hf.Gemma3ImageProcessor(size={"height": 2 * _SIDE, "width": 2 * _SIDE})
    processor = hf.Gemma3Processor(images, tokenizer, image_seq_length=16, **_template("<start_of_image>"))
    settings = {name.replace("_id", "_index"): value for name, value in ids.items()} | {"mm_tokens_per_image": 16}
    return processor, settings | {"vision_config": _TOWER | {"image_size": 2 * _SIDE, "vision_use_head": False}}


def _paligemma():
    tokenizer = byte_tokenizer(extra_special_tokens={"image_token": "<image>"}, bos_token="<bos>", pad_token="<end>")
    tokenizer.add_tokens(["\n"])
    images = hf.SiglipImageProcessor(size=_SQUARE, image_seq_length=16)
    images.image_seq_length = 16
    settings = {"image_token_index": tokenizer.image_token_id, "projection_dim": 256, "hidden_size": 256}
    settings |= {"text_config": {"vocab_size": 1536, "bos_token_id": tokenizer.bos_token_id}}  # It adds 1,152 tokens.
    return hf.PaliGemmaProcessor(images, tokenizer), settings | {"vision_config": _TOWER}


def _internvl():
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer, ids = _tokenizer(**marks, video_token="<video>")
    images, videos = hf.GotOcr2ImageProcessor(size=_SQUARE, max_patches=4), hf.InternVLVideoProcessor(size=_SQUARE)
    processor = hf.InternVLProcessor(images, tokenizer, videos, image_seq_length=4, **_template("<IMG_CONTEXT>"))
    settings = {"image_token_id": ids["context_image_token_id"], "image_seq_length": 4}
    return processor, settings | {"vision_config": _TOWER | {"image_size": [_SIDE] * 2, "patch_size": [_PATCH] * 2}}


def _glm4v():
    ends = {
        f"{kind}_{end}_token": f"<|{word}_of_{kind}|>"
        for kind in ("image", "video")
        for end, word in (("start", "begin"), ("end", "end"))
    }
    tokenizer, ids = _tokenizer(image_token="<|image|>", video_token="<|video|>", **ends)
    size = {"shortest_edge": 8 * _PATCH**2, "longest_edge": 512 * _PATCH**2}
    images, videos = (kind(size=dict(size)) for kind in (hf.Glm4vImageProcessor, hf.Glm4vVideoProcessor))
    template = _template("<|begin_of_image|><|image|><|end_of_image|>")
    return hf.Glm4vProcessor(images, tokenizer, videos, **template), ids | {"vision_config": {"depth": 2}}


PROCESSORS = {
    "qwen2_vl": lambda: _qwen(hf.Qwen2VLProcessor, hf.Qwen2VLVideoProcessor, 14, hidden_size=256),
    "qwen2_5_vl": lambda: _qwen(hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor, 14, fullatt_block_indexes=[1]),
    "qwen3_vl": lambda: _qwen3({"mrope_section": [24, 20, 20]}, deepstack_visual_indexes=[0]),
    "qwen3_5": lambda: _qwen3(_QUARTER_ROTATED),
    "qwen3_5_moe": lambda: _qwen3(_QUARTER_ROTATED),
    "llava": _llava,
    "llava_next": lambda: _llava(hf.LlavaNextProcessor, hf.LlavaNextImageProcessor, image_grid_pinpoints=_GRIDS),
    "llava_onevision": _llava_onevision,
    "idefics3": _idefics3,
    "mistral3": _mistral3,
    "gemma3": _gemma3,
    "paligemma": _paligemma,
    "internvl": _internvl,
    "glm4v": _glm4v,
    "glm4v_moe": _glm4v,
}
"""Each gives a processor, and the settings that make the config fit it."""


def with_images(model_type):
    def build(folder):
        with quietly():
            processor, own = PROCESSORS[model_type]()
            settings = settings_for(model_type)
            for name, value in own.items():
                settings[name] = settings[name] | value if isinstance(value, dict) else value
            write(model_type, settings, folder)
            processor.save_pretrained(folder)
        if settings["vision_config"]["model_type"] in ("siglip_vision_model", "clip_vision_model"):
            _name_tower_as_published(folder / "model.safetensors")

    return built(f"{model_type}+images", build, settings_for(model_type))


def _name_tower_as_published(file):
    """transformers saves a new tower of these kinds without `vision_model.`, and vLLM refuses that."""
    tensors = {
        key if "vision_model." in key else key.replace("vision_tower.", "vision_tower.vision_model."): values.clone()
        for key, values in load_file(file).items()
    }
    save_file(tensors, file, {"format": "pt"})
