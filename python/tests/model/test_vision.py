import pytest
import torch
from model_cases import k3_model, relative_error

from tercet.model import Cache, LanguageModel, VisionConfig, generate_batch, preset

IMAGE, WHICH_COLOUR, WHERE = 31, 30, 29
COLOURS, CORNERS = 0, 3  # the first token of each kind of answer
VISION = VisionConfig(
    image_token=IMAGE, patch_size=4, width=16, layers=1, head_size=8, feed_forward_width=32, position_grid=4
)


def questions_about_pictures(count):
    """Each picture is noise, with a small red, green or blue square somewhere in one of its quarters."""
    colours, corners, asks_where = (torch.randint(n, (count,)) for n in (3, 4, 2))
    pictures = 0.2 * torch.randn(count, 3, 16, 16)
    for picture, colour, corner in zip(pictures, colours, corners, strict=True):
        top, left = torch.randint(4, (2,)) + 8 * torch.stack([corner // 2, corner % 2])
        picture[colour, top : top + 5, left : left + 5] += 2
    prompts = torch.full((count, VISION.tokens_for(16, 16) + 1), IMAGE)
    prompts[:, -1] = torch.where(asks_where == 1, WHERE, WHICH_COLOUR)
    return pictures, prompts, torch.where(asks_where == 1, CORNERS + corners, COLOURS + colours)


def test_it_learns_to_answer_questions_about_a_picture():
    model, steps = k3_model(vision=VISION), 150
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        pictures, prompts, answers = questions_about_pictures(32)
        torch.nn.functional.cross_entropy(model(prompts, images=pictures)[:, -1], answers).backward()
        optimizer.param_groups[0]["lr"] = 6e-3 * min(1, 2 * (1 - step / steps))
        optimizer.step()
        optimizer.zero_grad()
        model.balance_experts()

    pictures, prompts, answers = questions_about_pictures(200)

    def accuracy(shown):
        completions = generate_batch(model, prompts.tolist(), images=shown, max_tokens=1, temperature=0)
        return (torch.tensor([completion.tokens[0] for completion in completions]) == answers).float().mean()

    assert accuracy(pictures) > 0.9
    assert accuracy(pictures.roll(1, 0)) < 0.45  # chance is 0.29


@torch.no_grad()
def test_images_of_several_sizes_go_to_their_own_places():
    model = k3_model(vision=VISION)
    images = [torch.randn(3, 8, 24), torch.randn(3, 16, 8), torch.randn(3, 8, 24)]
    tokens = torch.tensor([[1, IMAGE, IMAGE, IMAGE, 2, IMAGE, IMAGE, 3], [IMAGE, IMAGE, IMAGE, 4, IMAGE, 0, 0, 0]])
    together, cache = model(tokens, images=images, lengths=[8, 4]), Cache()
    pieces = [
        model(tokens[:1, :5], images=images[:1], cache=cache),
        model(tokens[:1, 5:], images=images[1:2], cache=cache),
    ]
    assert relative_error(together[:1], torch.cat(pieces, 1)) < 1e-4
    assert relative_error(together[1:, :4], model(tokens[1:, :4], images=images[2:])) < 1e-4


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (torch.zeros(3, 8, 16), "make 2 tokens, but tokens holds 1"),
        (torch.zeros(3, 8, 12), "multiples of 8, not 8 and 12"),
        (torch.zeros(8, 8, 3), r"\[3, height, width\]"),
        (torch.zeros(3, 8, 8, dtype=torch.uint8), "must be floats"),
    ],
)
def test_a_bad_image_is_named(image, message):
    with pytest.raises(ValueError, match=message):
        k3_model(vision=VISION)(torch.tensor([[IMAGE, 1]]), images=[image])


def test_image_tokens_without_their_images_are_refused():
    model = LanguageModel(preset("tiny", width=32, layers=1, vision=VisionConfig(image_token=255)))
    assert model(torch.tensor([[1, 2]]), images=[]).equal(model(torch.tensor([[1, 2]])))
    with pytest.raises(ValueError, match="make 0 tokens, but tokens holds 1"):
        model(torch.tensor([[1, 255]]), images=[])


def test_a_large_preset_can_be_cut_down():
    small = preset("k3", layers=8, vocab_size=1000)
    assert (small.vision.image_token, [layer for layer in range(8) if small.is_mla(layer)]) == (999, [3, 7])
    assert preset("kimi-linear", mla_every=1).is_mla(0)
