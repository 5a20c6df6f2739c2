import backbones
import numpy as np
import plainly
import pytest
import torch
import transformers
from PIL import Image
from test_model import sound, with_backbone
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

from benchmarks.moe import GEMMA4
from data import Tree
from model import Decoder
from support.formats.audio import Clip
from support.formats.chat import Slot, Turn
from support.formats.config import InputError
from support.formats.conversation import Picture
from support.layers.architecture import DecoderConfig
from support.layers.attention import Cached, KVCache, Packed
from support.layers.vision import Vision

IMAGE = 100


@pytest.fixture(scope="module")
def model():
    return backbones.reference("gemma4")


def vision_like(model):
    vision = Vision(backbones.config_json(model))
    vision.load_state_dict({name: x for name, x in model.model.state_dict().items() if "language_model" not in name})
    return vision


def picture(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


def processed(images):
    inputs = Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70)(images, return_tensors="pt")
    return {name: inputs[name] for name in ("pixel_values", "image_position_ids")}


@torch.no_grad()
def test_tokens_equal_transformers_at_any_aspect_ratio(model):
    images = [picture(*size) for size in [(61, 37), (60, 42), (1, 1), (200, 331), (900, 3), (2, 500)]]
    vision, theirs = vision_like(model), model.model.get_image_features(**processed(images)).pooler_output
    assert [vision.count(image) for image in images] == [len(tokens) for tokens in theirs]
    torch.testing.assert_close(vision([*map(vision.pixels, images)]), torch.cat(theirs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("window", [7, 90])
@torch.no_grad()
def test_images_among_text_equal_transformers_packed_and_cached(window):
    model, images = backbones.reference("gemma4", sliding_window=window), [picture(61, 37), picture(20, 33)]
    vision, decoder = vision_like(model), backbones.decoder_like(model)
    a, b = map(vision.count, images)
    numbers = torch.tensor([-1] * 5 + [0] * a + [-1] * 2 + [1] * b + [-1] * 9)
    T, shown = len(numbers), numbers >= 0
    tokens = torch.where(shown, IMAGE, torch.randint(1, IMAGE, (T,)))
    theirs = model.model(tokens[None], mm_token_type_ids=shown[None].long(), **processed(images)).last_hidden_state[0]

    embeds = decoder.embed(tokens).index_put((shown,), vision([*map(vision.pixels, images)]))
    # The second copy of the sequence puts an image across the border between two blocks of queries.
    twice = Packed(torch.arange(T).repeat(2), torch.tensor([T, 2 * T]).repeat_interleave(T), numbers.repeat(2))
    torch.testing.assert_close(decoder(embeds.repeat(2, 1), twice), theirs.repeat(2, 1), atol=2e-4, rtol=1e-4)
    cache, counts = KVCache(), [3, a + 3, 1, b + 8, 1]
    steps = zip(embeds.split(counts), numbers.split(counts))
    cached = torch.cat([decoder(x, Cached([cache], [len(x)], "cpu", images)) for x, images in steps])
    torch.testing.assert_close(cached, theirs, atol=2e-4, rtol=1e-4)


@torch.no_grad()
def test_audio_images_and_text_in_one_sequence_equal_transformers(tmp_path):
    model, theirs = with_backbone("gemma4", tmp_path)
    image, clip = picture(61, 37), Clip(sound(0.9))
    image.save(tmp_path / "image.png")
    heard, seen = model.slots(clip), model.slots(Picture(tmp_path / "image.png"))
    tokens = [5, *heard, 6, 7, *seen, 8, *heard, *seen, 9]

    stand_ins = {Clip: 1, Picture: theirs.config.image_token_id}
    ids = torch.tensor([[stand_ins[type(t.media)] if isinstance(t, Slot) else t for t in tokens]])
    embeds = theirs.get_input_embeddings()(ids).index_put((ids == 1,), plainly.hear(model, [clip, clip]))
    shown = (ids == stand_ins[Picture]).long()
    expected = theirs.model(inputs_embeds=embeds, mm_token_type_ids=shown, **processed([image] * 2)).last_hidden_state[
        0
    ]

    T, cache = len(tokens), KVCache()
    view = Tree([Turn([*tokens, 0], list(range(1, T + 1)))]).view(model)
    torch.testing.assert_close(model(view), expected, atol=2e-4, rtol=1e-4)
    model.extend([cache], [tokens[:3]])
    torch.testing.assert_close(model.extend([cache], [tokens[3:]]), expected[-1:], atol=2e-4, rtol=1e-4)


def test_every_name_and_shape_of_the_full_size_model_matches():
    tower = dict(hidden_size=1152, intermediate_size=4304, num_hidden_layers=27, head_dim=72, standardize=True)
    tower |= dict(model_type="gemma4_vision", num_attention_heads=16, num_key_value_heads=16)
    released = {"text_config": GEMMA4, "vision_config": tower}
    with torch.device("meta"):
        model = transformers.Gemma4Model(transformers.Gemma4Config(text_config=dict(GEMMA4), vision_config=dict(tower)))
        decoder, vision = Decoder(DecoderConfig.from_hf(released)), Vision(released)
    ours = decoder.state_dict(prefix="language_model.") | vision.state_dict()
    assert {name: x.shape for name, x in ours.items()} == {name: x.shape for name, x in model.state_dict().items()}
    assert 25e9 < sum(x.numel() for x in ours.values()) < 26e9
    assert DecoderConfig.from_hf(backbones.config_json(model)) == decoder.config


@pytest.mark.parametrize("change", [{"use_clipped_linears": True}, {"model_type": "siglip_vision_model"}])
def test_another_kind_of_tower_is_refused_by_name(model, change):
    hf = backbones.config_json(model)
    hf["vision_config"] |= change
    with pytest.raises(InputError, match=next(iter(change))):
        Vision(hf)
