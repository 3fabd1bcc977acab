"""The zoo's inputs. Each function gives a list of three, whose sizes lie in one default bucket."""

import torch

VOCAB = 96
BATCHES = (2, 3, 5)
LENGTHS = (12, 10, 15)
SIDES = ((32, 30), (28, 26), (30, 32))


def together(*inputs):
    """Joins lists of keyword inputs, size by size."""
    return [
        {k: v for part in parts for k, v in part.items()} for parts in zip(*inputs, strict=True)
    ]


def token_batch(batch, length):
    """The second row is padded."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1, -3:] = 0
    return {"input_ids": torch.randint(3, VOCAB, (batch, length)), "attention_mask": mask}


def tokens():
    return [token_batch(2, length) for length in LENGTHS]


def ids(name="input_ids"):
    return [{name: batch["input_ids"]} for batch in tokens()]


def labelled():
    return [
        {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}
        for batch in tokens()
    ]


def images(sides=SIDES):
    return [(torch.randn(2, 3, height, width),) for height, width in sides]


def image_batches():
    """For an architecture that fixes height and width."""
    return [(torch.randn(batch, 3, 32, 32),) for batch in BATCHES]


def pixels(sides=SIDES):
    return [{"pixel_values": image} for (image,) in images(sides)]


def pixel_batches():
    return [{"pixel_values": image} for (image,) in image_batches()]


def segmented():
    return together(pixels(), [{"labels": torch.randint(3, (2, *sides))} for sides in SIDES])


def audio():
    return [{"input_values": torch.randn(2, samples)} for samples in (400, 360, 490)]
