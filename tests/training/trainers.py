"""The stock Trainer to compare with, and small jobs for both."""

import copy

import pytest
import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

import torch2xla
from tests.helpers import on_xla

LOGGED = ("loss", "grad_norm", "learning_rate", "eval_loss", "epoch", "step", "train_loss")


class Tagger(torch.nn.Module):
    """Quick to compile. Like a language model, it divides its loss by the step's token count."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(64, 32), torch.nn.Linear(32, 64)

    def forward(self, input_ids, attention_mask, labels=None, **kwargs):
        logits = self.head(self.embed(input_ids).tanh())
        if labels is None:
            return {"logits": logits}
        total = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="sum")
        count = kwargs.get("num_items_in_batch", (labels != -100).sum())
        return {"loss": total / count, "logits": logits}


class MeanTagger(Tagger):
    accepts_loss_kwargs = False


def texts(count, width=None):
    """Rows with unequal numbers of labels. With a width, all batches have one shape."""
    rows = []
    for length in torch.randint(3, 9, (count,)).tolist():
        ids = torch.randint(3, 64, (width or length,))
        mask = (torch.arange(len(ids)) < length).long()
        rows.append(dict(input_ids=ids, attention_mask=mask, labels=ids.where(mask > 0, -100)))
    return rows


def collate(rows):
    def padded(key):
        return pad_sequence([row[key] for row in rows], True, -100 if key == "labels" else 0)

    return hf.BatchEncoding({key: padded(key) for key in rows[0]})


def arguments(folder, **given):
    defaults = dict(
        per_device_train_batch_size=4,
        learning_rate=1e-2,
        adam_epsilon=1e-6,
        num_train_epochs=2,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    return hf.TrainingArguments(str(folder), **{**defaults, **given})


def build(kind, model, folder, data, xla=None, given=None, **settings):
    given = {"train_dataset": data, "data_collator": collate, **(given or {})}
    if issubclass(kind, torch2xla.Trainer):
        given["xla"] = {"strict": True, "cache_dir": False, **(xla or {})}
    return kind(model, arguments(folder, **settings), **given)


def assert_same_logs(ours, stock, rel=1e-4, count=None):
    """The last entry sums up the steps of one run, which `count` can leave out."""
    actual, expected = (
        [{key: entry[key] for key in LOGGED if key in entry} for entry in history[:count]]
        for history in (ours.state.log_history, stock.state.log_history)
    )
    assert len(expected) > 1 and actual == [pytest.approx(entry, rel=rel) for entry in expected]


def assert_same_weights(ours, stock, atol=2e-5):
    # Read directly, since state_dict() would fetch them from a device.
    weights = [dict(trainer.model.named_parameters()) for trainer in (ours, stock)]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=atol)


def train_both(model, folder, data, xla=None, given=dict, kinds=None, rel=1e-4, **settings):
    """Trains copies of the model. `given` makes the constructor's other arguments, for each."""
    ours, stock = (
        build(kind, copy.deepcopy(model), folder / name, data, xla, given(), **settings)
        for name, kind in zip(
            ("xla", "stock"), kinds or (torch2xla.Trainer, hf.Trainer), strict=True
        )
    )
    stock.train()
    with on_xla() as grown:
        ours.train()
    assert_same_logs(ours, stock, rel)
    return ours, stock, grown
