"""Faults in how images are processed, and in pooling. They are planted as the model loads."""


def swapped_channels(fault):
    from PIL import Image
    from vllm.multimodal.media.image import ImageMediaIO

    convert = ImageMediaIO._convert_image_mode
    ImageMediaIO._convert_image_mode = lambda io, image: Image.merge("RGB", convert(io, image).split()[::-1])


def resampling_filter(fault):
    from PIL import Image
    from transformers import BaseImageProcessor

    call, resample = BaseImageProcessor.__call__, Image.Resampling[fault["name"]]
    BaseImageProcessor.__call__ = lambda *args, **options: call(*args, **options | {"resample": resample})


def images_hashed_by_size(fault):
    from vllm.multimodal.hasher import MultiModalHasher

    serialize = MultiModalHasher.serialize_item

    def by_size(item):
        image = getattr(item, "media", item)
        return serialize(str(image.size) if hasattr(image, "getpixel") else item)

    MultiModalHasher.serialize_item = staticmethod(by_size)


def mrope_axes_swapped(fault):
    from vllm.model_executor.models.qwen2_5_vl import Qwen2_5_VLForConditionalGeneration as Model

    compute = Model.get_mrope_input_positions

    def swapped(*args, **options):
        positions, delta = compute(*args, **options)
        return positions[[0, 2, 1]], delta

    Model.get_mrope_input_positions = swapped


def _pool_by(pool):
    """`pool` gets one text's rows, and the length of the batch's longest text."""
    import torch
    from vllm.model_executor.layers.pooler.seqwise.methods import MeanPool

    def forward(pooler, hidden, metadata):
        lengths = metadata.get_pooling_cursor().prompt_lens_cpu.tolist()
        return torch.stack([pool(rows.float(), max(lengths)) for rows in hidden[: sum(lengths)].split(lengths)])

    MeanPool.forward = forward


def mean_over_padding(fault):
    _pool_by(lambda rows, longest: (rows.sum(0) + (longest - len(rows)) * rows[-1]) / longest)


def first_token_pooling(fault):
    _pool_by(lambda rows, longest: rows[0])


ON_IMAGES_AND_POOLING = (
    swapped_channels,
    resampling_filter,
    images_hashed_by_size,
    mrope_axes_swapped,
    mean_over_padding,
    first_token_pooling,
)
