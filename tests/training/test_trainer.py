"""torch2xla.Trainer against the stock one."""

import copy
import subprocess
import sys
import types
import warnings

import jax
import peft
import pytest
import torch
import transformers as hf

import torch2xla
from tests.helpers import counted, on_xla
from tests.runtime.devices.conftest import remote, traffic  # noqa: F401
from tests.training.loops import tiny_llama
from tests.training.trainers import (
    MeanTagger,
    Tagger,
    assert_same_logs,
    assert_same_weights,
    build,
    collate,
    texts,
    train_both,
)

slow = pytest.mark.slow


def lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False)
    return peft.get_peft_model(tiny_llama(), config)


def mesh():
    return jax.make_mesh((8,), ("data",), devices=jax.devices("cpu"))


class Watcher(hf.TrainerCallback):
    """Notes the events, and what a callback may read at each."""

    def __init__(self):
        self.events, self.weights = [], []

    def on_step_begin(self, args, state, control, **kwargs):
        self.events.append(("begin", state.global_step))

    def on_substep_end(self, args, state, control, **kwargs):
        self.events.append(("substep", state.global_step))

    def on_step_end(self, args, state, control, model, optimizer, **kwargs):
        self.events.append(("end", state.global_step))
        weight = model.head.weight
        self.weights.append((weight.detach().clone(), optimizer.state[weight]["exp_avg"].clone()))


def callback(trainer, kind):
    return next(c for c in trainer.callback_handler.callbacks if isinstance(c, kind))


@pytest.mark.parametrize("kind", [Tagger, pytest.param(MeanTagger, marks=slow)])
def test_accumulation_clipping_and_the_schedule(kind, tmp_path):
    # Five batches to an epoch, so its last step has two and not three.
    settings = dict(gradient_accumulation_steps=3, max_grad_norm=0.3, warmup_steps=1)
    ours, stock, grown = train_both(
        kind(), tmp_path, texts(20, 8), weight_decay=0.1, lr_scheduler_type="cosine", **settings
    )
    assert (grown.xla_compiles, grown.xla_calls) == (2, 10)
    assert all(entry["grad_norm"] > 0.3 for entry in stock.state.log_history[:-1])
    assert_same_weights(ours, stock)
    states = [trainer.optimizer.state_dict() for trainer in (ours, stock)]
    torch.testing.assert_close(states[0]["state"], states[1]["state"])
    assert states[0]["param_groups"] == states[1]["param_groups"]
    assert ours.accelerator.sync_gradients


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"max_grad_norm": 0.0},
        *({"optim": name} for name in ("adamw_torch", "adafactor", "adagrad", "rmsprop", "sgd")),
    ],
    ids=str,
)
def test_optimizers(settings, tmp_path):
    ours, stock, _ = train_both(Tagger(), tmp_path, texts(8, 8), learning_rate=1e-3, **settings)
    assert_same_weights(ours, stock)


@slow
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (tiny_llama, {"gradient_accumulation_steps": 2}),
        (tiny_llama, {"bf16": True, "rel": 3e-2}),
        (tiny_llama, {"activation_checkpointing": True}),
        (lora, {"activation_checkpointing": True}),
        (
            lora,
            {
                "activation_checkpointing": True,
                "activation_checkpointing_kwargs": {"use_reentrant": True},
            },
        ),
        (lora, {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 2}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or " ".join(value),
)
def test_a_language_model_with_dynamic_padding(make, settings, tmp_path):
    _, _, grown = train_both(make(), tmp_path, texts(14), **settings)
    assert grown.xla_calls == 8


@slow
def test_neftune_runs_as_several_programs(tmp_path):
    settings = {"neftune_noise_alpha": 1e-7, "xla": {"strict": False}}
    with pytest.warns(torch2xla.FallbackWarning, match="cannot be one XLA program"):
        _, _, grown = train_both(tiny_llama(), tmp_path, texts(14), **settings)
    assert grown.xla_calls > 8


@slow
def test_bfloat16_is_what_runs(tmp_path):
    model, data = Tagger(), texts(4, 8)
    losses = {}
    for bf16 in (False, True):
        ours, stock, _ = train_both(model, tmp_path, data, bf16=bf16, rel=3e-2)
        losses[bf16] = [t.state.log_history[0]["loss"] for t in (ours, stock)]
    assert losses[True][0] != pytest.approx(losses[False][0], rel=1e-6)


@slow
def test_a_subclass_with_its_own_loss(tmp_path):
    class OwnLoss:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = super().compute_loss(model, inputs, False, num_items_in_batch)
            return loss * (1 + self.state.global_step) + inputs.input_ids.float().mean()

    kinds = [type("Own", (OwnLoss, base), {}) for base in (torch2xla.Trainer, hf.Trainer)]
    assert_same_weights(*train_both(Tagger(), tmp_path, texts(12, 8), kinds=kinds)[:2])


@slow
def test_compute_loss_func(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        return (outputs["logits"].square().mean(-1) * (labels >= 0)).sum() / num_items_in_batch

    ours, stock, _ = train_both(
        Tagger(),
        tmp_path,
        texts(12, 8),
        given=lambda: {"compute_loss_func": loss},
        gradient_accumulation_steps=2,
    )
    assert_same_weights(ours, stock)


@slow
@pytest.mark.parametrize("place", ["shared", "device", "mesh"])
def test_evaluation_callbacks_and_the_best_model(place, tmp_path):
    xla = {"shared": {}, "device": {"device": jax.devices("cpu")[1]}, "mesh": {"mesh": mesh()}}
    held_out = texts(5)  # a batch that does not divide among the devices

    def given():
        return {
            "eval_dataset": held_out,
            "callbacks": [Watcher()],
            "compute_metrics": lambda result: {"mean": float(result.predictions.mean())},
        }

    ours, stock, _ = train_both(
        Tagger(),
        tmp_path,
        texts(27),
        xla[place],
        given,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        **dict(eval_strategy="steps", eval_steps=1, save_strategy="steps", save_steps=1),
        **dict(load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True),
    )
    assert ours.state.best_global_step == stock.state.best_global_step
    assert_same_weights(ours, stock)
    seen, expected = callback(ours, Watcher), callback(stock, Watcher)
    assert seen.events == expected.events
    torch.testing.assert_close(seen.weights, expected.weights, rtol=1e-4, atol=2e-5)
    with on_xla():
        predicted = ours.predict(held_out)
    wanted = stock.predict(held_out)
    torch.testing.assert_close(predicted.predictions, wanted.predictions, rtol=1e-4, atol=1e-4)
    assert predicted.metrics["test_mean"] == pytest.approx(wanted.metrics["test_mean"], abs=1e-5)


@pytest.mark.parametrize("place", ["device", pytest.param("mesh", marks=slow)])
def test_only_batches_and_numbers_cross(place, tmp_path, remote, traffic):  # noqa: F811
    class Meter(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            assert sum(param.numel() for param in model.parameters())
            if state.global_step == 1:
                traffic.clear()
            self.moved = max(traffic.sent, default=0), max(traffic.received, default=0)

    xla = {"device": remote} if place == "device" else {"mesh": mesh(), "shardings": "fsdp"}
    held_out = texts(8, 8)
    evaluates = dict(eval_strategy="epoch", prediction_loss_only=True) if place == "mesh" else {}
    ours, stock, _ = train_both(
        Tagger(),
        tmp_path,
        texts(16, 8),
        xla,
        lambda: {"callbacks": [Meter()], "eval_dataset": held_out},
        per_device_train_batch_size=8,
        **evaluates,
    )
    sent, received = callback(ours, Meter).moved
    assert sent == collate(held_out)["input_ids"].nbytes
    # An evaluation brings back the logits. Each weight has 8,192 bytes.
    assert received == (8 * 8 * 64 * 4 if evaluates else 4) and 8192 not in traffic.sent
    assert_same_weights(ours, stock)


@slow
def test_a_callback_may_edit_weights_that_are_on_a_device(tmp_path, remote):  # noqa: F811
    class Clamp(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            model.head.weight.data.clamp_(-0.1, 0.1)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*was edited")
        ours, stock, _ = train_both(
            Tagger(), tmp_path, texts(8, 8), {"device": remote}, lambda: {"callbacks": [Clamp()]}
        )
    assert_same_weights(ours, stock)


@slow
@pytest.mark.parametrize("make", [Tagger, lora])
@pytest.mark.parametrize("ours_saves", [True, False])
def test_each_resumes_from_the_others_checkpoint(make, ours_saves, tmp_path):
    model, data, xla = make(), texts(43, 8), {"mesh": mesh(), "shardings": "fsdp"}
    settings = dict(per_device_train_batch_size=8, gradient_accumulation_steps=2)
    saves = dict(save_strategy="steps", save_steps=2)
    _, stock, _ = train_both(model, tmp_path, data, xla, **settings, **saves)
    kind, saver = (hf.Trainer, "xla") if ours_saves else (torch2xla.Trainer, "stock")
    resumed = build(kind, model, tmp_path / "resumed", data, xla, **settings)
    with counted() as grown:
        resumed.train(str(tmp_path / saver / "checkpoint-2"))
    assert grown.xla_calls == (0 if ours_saves else 8)
    assert_same_logs(resumed, stock, count=-1)
    assert_same_weights(resumed, stock, atol=1e-4)


class GradientReader(hf.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.seen.append((model.head.weight.detach().clone(), model.head.weight.grad.clone()))


@slow
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_callback_that_reads_gradients_gets_them(is_remote, tmp_path, remote):  # noqa: F811
    xla = {"strict": False, "device": remote if is_remote else None}
    with pytest.warns(torch2xla.FallbackWarning, match="GradientReader.on_pre_optimizer_step"):
        ours, stock, _ = train_both(
            Tagger(),
            tmp_path,
            texts(12, 8),
            xla,
            lambda: {"callbacks": [GradientReader()]},
            gradient_accumulation_steps=2,
        )
    seen = [callback(trainer, GradientReader).seen for trainer in (ours, stock)]
    torch.testing.assert_close(*seen, rtol=1e-4, atol=2e-5)


class BetweenBatches(hf.TrainerCallback):
    def __init__(self, edit):
        self.edit = edit

    def on_substep_end(self, args, state, control, model, **kwargs):
        self.edit(model)


def halve_in_place(model):
    model.head.weight.grad.mul_(0.5)


def halve(model):
    model.head.weight.grad = model.head.weight.grad / 2


@pytest.mark.parametrize(
    ("edit", "is_remote"),
    [
        (torch.nn.Module.zero_grad, False),
        *(pytest.param(halve_in_place, away, marks=slow) for away in (False, True)),
        *(pytest.param(halve, away, marks=slow) for away in (False, True)),
        pytest.param(lambda model: model.head.zero_grad(set_to_none=False), True, marks=slow),
    ],
)
@pytest.mark.filterwarnings("ignore:.*gradients were put in")
def test_a_callback_may_edit_accumulated_gradients(edit, is_remote, tmp_path, remote):  # noqa: F811
    ours, stock, _ = train_both(
        Tagger(),
        tmp_path,
        texts(12, 8),
        {"strict": edit is not halve, "device": remote if is_remote else None},
        lambda: {"callbacks": [BetweenBatches(edit)]},
        gradient_accumulation_steps=3,
    )
    assert_same_weights(ours, stock)


@slow
@pytest.mark.parametrize("name", ["training_step", "backward", "step"])
def test_a_method_that_was_set_on_an_object(name, tmp_path):
    def trained(kind, model):
        given = {"optimizers": (torch.optim.SGD(model.parameters(), 0.1), None)}
        trainer = build(kind, model, tmp_path, data, {"strict": False}, given)
        owners = {"backward": trainer.accelerator, "step": trainer.optimizer}
        owner = owners.get(name, trainer)
        inner = getattr(owner, name)

        def method(_, *args, **kwargs):
            if name == "step":
                halve(model)
            result = inner(*args, **kwargs)
            halve(model)
            return result

        setattr(owner, name, types.MethodType(method, owner))
        trainer.train()
        return trainer

    model, data = Tagger(), texts(8, 8)
    stock = trained(hf.Trainer, copy.deepcopy(model))
    with on_xla(), pytest.warns(torch2xla.FallbackWarning, match=name):
        ours = trained(torch2xla.Trainer, model)
    assert_same_weights(ours, stock)


@slow
def test_a_subclass_that_edits_gradients(tmp_path):
    class Halving:
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            if model.head.weight.grad is not None:
                model.head.weight.grad /= 2
            return loss

    kinds = [type("Own", (Halving, base), {}) for base in (torch2xla.Trainer, hf.Trainer)]
    with pytest.warns(torch2xla.FallbackWarning, match="Halving.training_step"):
        ours, stock, _ = train_both(Tagger(), tmp_path, texts(8, 8), {"strict": False}, kinds=kinds)
    assert_same_weights(ours, stock)


@slow
def test_an_optimizer_over_part_of_the_model(tmp_path):
    model, data = Tagger(), texts(8, 8)

    def trainer(kind, model):
        given = {"optimizers": (torch.optim.SGD(model.head.parameters(), 0.1), None)}
        return build(kind, model, tmp_path, data, {"strict": False}, given, max_grad_norm=0.1)

    stock = trainer(hf.Trainer, copy.deepcopy(model))
    stock.train()
    ours = trainer(torch2xla.Trainer, model)
    with on_xla(), pytest.warns(torch2xla.FallbackWarning, match="optimizer's parameters"):
        ours.train()
    assert_same_logs(ours, stock)
    assert_same_weights(ours, stock)


@slow
def test_the_optimizer_steps_once(tmp_path):
    model, steps = Tagger(), []
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    given = {"optimizers": (optimizer, None)}
    trainer = build(torch2xla.Trainer, model, tmp_path, texts(8, 8), {"strict": False}, given)
    with on_xla(), pytest.warns(torch2xla.FallbackWarning, match="step hooks"):
        trainer.train()
    assert len(steps) == trainer.state.global_step == 4


@slow
def test_a_failed_run_leaves_things_usable(tmp_path, remote):  # noqa: F811
    model, data = Tagger(), texts(16, 8)
    settings = dict(gradient_accumulation_steps=2, train_sampling_strategy="sequential")
    stock = build(hf.Trainer, copy.deepcopy(model), tmp_path, data, **settings)
    ours = build(torch2xla.Trainer, model, tmp_path, data, {"device": remote}, **settings)
    data[-1]["labels"][0] = 1000  # in the second batch of the second step
    for trainer in (stock, ours):
        with pytest.raises(IndexError):
            trainer.train()
    assert ours.state.global_step == 1
    assert_same_weights(ours, stock)
    data[-1]["labels"][0] = 5
    stock.train()
    with on_xla():
        ours.train()
    assert_same_logs(ours, stock)
    assert_same_weights(ours, stock)


@slow
def test_model_init_and_a_wrappers_options(tmp_path, remote, traffic):  # noqa: F811
    data, trainers = texts(8, 8), []
    for kind in (torch2xla.Trainer, hf.Trainer):
        trainers.append(build(kind, None, tmp_path, data, given={"model_init": lambda: Tagger()}))
        for _ in range(2):
            with counted() as grown:
                trainers[-1].train()
            assert grown.xla_calls == (4 if kind is torch2xla.Trainer else 0)
    assert_same_weights(*trainers)

    model = Tagger()
    trainer = build(torch2xla.Trainer, torch2xla.wrap(model, device=remote), tmp_path, data)
    trainer.train()
    assert trainer.model is model and model.head.weight.nbytes in traffic.sent


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"fp16": True}, "fp16"),
        ({"torch_compile": True}, "torch_compile"),
        ({"torch_compile_backend": "xla_jax"}, "torch_compile_backend='xla_jax'"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"use_liger_kernel": True}, "use_liger_kernel"),
        ({"debug": "underflow_overflow"}, "debug"),
        ({"activation_checkpointing_kwargs": {"offload": True}}, "offload"),
        ({"optim": "adamw_8bit"}, "optim='adamw_8bit'"),
        ({"xla": {"freeze": True}}, "freeze"),
        ({"xla": {"devise": "tpu"}}, "Did you mean 'device'"),
        ({"xla": {"mesh": mesh()}}, "per_device_train_batch_size=4.*\n.*\n.*multiple of 8"),
        ({"given": {"optimizer_cls_and_kwargs": (torch.optim.Adafactor, {})}}, "optimizer_cls"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_named(settings, named, tmp_path):
    with pytest.raises(torch2xla.Error, match=named):
        build(torch2xla.Trainer, Tagger(), tmp_path, texts(4), **settings)


def test_other_bad_arguments(tmp_path):
    model = Tagger()
    given = {"optimizers": (torch.optim.LBFGS(model.parameters()), None)}
    with pytest.raises(torch2xla.Error, match=r"from optimizers: .*LBFGS.*closure"):
        build(torch2xla.Trainer, model, tmp_path, texts(4), given=given)
    with pytest.raises(torch2xla.Error, match="xla='tpu'"):
        torch2xla.Trainer(model, xla="tpu")
    given = {"callbacks": [GradientReader]}
    with pytest.raises(torch2xla.Error, match=r"(?s)GradientReader.*strict=True"):
        build(torch2xla.Trainer, model, tmp_path, texts(4), given=given).train()


@slow
def test_transformers_stays_optional():
    script = (
        "import sys; sys.modules['transformers'] = None\n"
        "from torch2xla import *\n"
        "import torch2xla; torch2xla.Trainer"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "line 3" in result.stderr and "pip install 'torch2xla[hf]'" in result.stderr
