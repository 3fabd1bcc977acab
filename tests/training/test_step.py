import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torch2xla
from tests.helpers import counted, heavy_torch_ops, on_xla
from tests.training.loops import (
    Twins,
    adamw,
    assert_unchanged,
    batches,
    classify,
    language_loss,
    mlp,
    sgd,
    snapshot,
    tiny_llama,
)
from torch2xla.errors import FallbackWarning

LENIENT = {"strict": False}


def test_a_hugging_face_model_with_tied_weights():
    twins = Twins(tiny_llama(tie_word_embeddings=True), sgd, language_loss, max_grad_norm=1.0)
    data = [(torch.randint(64, (2, 6)),) for _ in range(20)]
    assert twins.run(data).xla_compiles == 1
    assert heavy_torch_ops(lambda: twins.step(*data[0])) == []
    assert twins.models[0].lm_head.weight is twins.models[0].model.embed_tokens.weight


@pytest.mark.slow
def test_a_hugging_face_model_that_logs_a_warning():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2)).eval()
    Twins(model, sgd, language_loss).run([(torch.randint(16, (2, 4)),)])


def test_the_disk_cache_spares_tracing_and_compiling(tmp_path, monkeypatch):
    options = {"cache_dir": tmp_path}
    data = batches(2)
    for is_warm in (False, True):
        if is_warm:
            monkeypatch.setattr("torch2xla.training.loss_tracing._differentiate", None)
        grown = Twins(mlp(), adamw, options=options).run(data)
        assert (grown.xla_compiles, grown.cache_hits) == (not is_warm, is_warm)
    monkeypatch.undo()
    assert (
        Twins(mlp().eval().double(), adamw, options=options)
        .run([(x.double(), y) for x, y in data])
        .xla_compiles
        == 1
    )


def test_aux_and_keywords():
    def loss_fn(model, x, *, y):
        logits = model(x)
        return F.cross_entropy(logits, y), {"logits": logits, "row": logits[0], "count": 3}

    twins = Twins(mlp(), adamw, loss_fn)
    [(x, y)] = batches(1)
    loss, aux = twins.step(x, y=y)
    twins.close((loss, aux), twins.eager(x, y=y))
    assert not loss.requires_grad and not aux["logits"].requires_grad
    assert all(p.grad is None for p in twins.models[0].parameters())


def test_accumulation():
    twins = Twins(mlp(), adamw, accumulate=3, max_grad_norm=0.3)
    grown = twins.run(batches(10))
    assert (grown.xla_compiles, grown.xla_calls) == (2, 10)


def test_accumulation_over_calls_that_reach_different_parameters():
    model = nn.ModuleList([nn.Linear(32, 3), nn.Linear(32, 3)])
    twins = Twins(model, adamw, lambda m, x, y, head: classify(m[head], x, y), accumulate=2)
    twins.run([(*batch, head) for batch, head in zip(batches(6), [0, 1, 1, 1, 1, 0], strict=True)])


def test_batch_norm_through_train_and_eval():
    layers = [nn.Unflatten(1, (2, 4, 4)), nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True)]
    twins = Twins(nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3)), sgd)
    for training in (True, False, True):
        for model in twins.models:
            model.train(training)
        grown = twins.run(batches(2))
    assert grown.xla_compiles == 0


def test_python_state_is_never_stale():
    settings = {"weight": 1.0}
    twins = Twins(mlp(), sgd, lambda m, x, y: classify(m, x, y) * settings["weight"])

    def anneal():
        settings["weight"] *= 0.9

    twins.run(batches(2), [anneal])
    assert twins.run(batches(4), [anneal]).xla_compiles == 0
    for model in twins.models:
        model[1].register_forward_hook(lambda module, args, out: out * 2)
    twins.run(batches(1))


def test_side_effects_happen_at_every_call():
    seen = []

    def loss_fn(model, x, y):
        model.latest = classify(model, x, y)
        return model.latest

    model = mlp()
    step = torch2xla.train_step(model, sgd(model), loss_fn, strict=True)
    for batch in batches(2):
        seen.append(step(*batch))
        assert model.latest == seen[-1]


@pytest.mark.slow
def test_later_batch_sizes_share_a_program():
    twins = Twins(mlp(), adamw)
    assert twins.run([batches(1, size)[0] for size in (8, 5, 6, 5)]).xla_compiles == 2


@pytest.mark.parametrize("inside", [True, False])
def test_autocast(inside):
    def loss_fn(model, x, y):
        with torch.autocast(
            "cpu", torch.bfloat16, enabled=inside or torch.is_autocast_enabled("cpu")
        ):
            logits = model(x)
        return F.cross_entropy(logits.float(), y), logits

    twins = Twins(mlp(), sgd, loss_fn)
    twins.tolerances = {"rtol": 2e-2, "atol": 1e-2}
    for batch in batches(3):
        with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
            result = twins.step(*batch)
            twins.close(result, twins.eager(*batch))
        assert result[1].dtype == torch.bfloat16
    twins.assert_same_state()


def test_dropout_follows_the_seed_and_checkpointing_keeps_its_mask():
    def loss_fn(model, x):
        out = checkpoint(lambda x: F.dropout(model.weight * x, 0.5), x, use_reentrant=False)
        return out.sum(), out

    model = nn.LayerNorm(64, bias=False)
    step = torch2xla.train_step(model, torch.optim.SGD(model.parameters(), 0.25), loss_fn)
    masks = []
    for seed in (1, 2, 1):
        nn.init.ones_(model.weight)
        torch.manual_seed(seed)
        _, out = step(torch.ones(64))
        torch.testing.assert_close(model.weight.data, 1 - 0.25 * out)
        masks.append(out)
    assert torch.equal(masks[0], masks[2]) and not torch.equal(masks[0], masks[1])


def test_a_recurrent_model():
    twins = Twins(nn.GRU(32, 3), sgd, lambda m, x, y: F.cross_entropy(m(x)[0], y))
    twins.run(batches(2))


@pytest.mark.parametrize("wrapper", [torch2xla.wrap, torch.compile])
def test_a_wrapped_model(wrapper):
    twins = Twins(mlp(), adamw)
    twins.step = torch2xla.train_step(wrapper(twins.models[0]), twins.optimizers[0], classify)
    assert twins.run(batches(3)).xla_calls == 3


@pytest.mark.parametrize("warm_steps", [0, 3])
def test_a_step_that_raises_changes_nothing(warm_steps):
    twins = Twins(nn.Sequential(nn.BatchNorm1d(32), mlp()), sgd if warm_steps else adamw)
    model, optimizer = twins.models[0], twins.optimizers[0]
    if warm_steps:
        twins.run(batches(warm_steps))
    before = snapshot(model, optimizer)
    [(x, y)] = batches(1)
    with pytest.raises(IndexError):
        twins.step(x, y + 7)
    assert_unchanged(model, optimizer, before)
    with pytest.raises(Exception, match="32"):
        twins.step(x[:, :5], y)
    assert_unchanged(model, optimizer, before)
    assert twins.run(batches(2)).xla_calls == 2


def test_an_op_that_xla_cannot_run_stays_inside_the_step():
    twins = Twins(mlp(), adamw, lambda m, x, y: m(x)[y > 0].square().mean(), LENIENT)
    with pytest.warns(FallbackWarning), counted() as grown:
        for batch in batches(3):
            twins.close(twins.step(*batch), twins.eager(*batch))
    twins.assert_same_state()
    assert grown.xla_calls > 0


def branching(model, x, y):
    loss = classify(model, x, y)
    return loss * 2 if loss > 1.1 else loss


def test_a_graph_break_runs_in_pieces_with_one_warning():
    twins = Twins(mlp(), adamw, branching, LENIENT, accumulate=2, max_grad_norm=0.5)
    with pytest.warns(FallbackWarning, match=r"loss > 1\.1") as caught:
        twins.run(batches(6))
    assert sum(w.category is FallbackWarning for w in caught) == 1
    with pytest.raises(torch2xla.Error, match=r"loss > 1\.1"):
        Twins(mlp(), adamw, branching).step(*batches(1)[0])


def add_gradient_hook(model, optimizer):
    model[0].weight.register_hook(lambda grad: grad * 0.5)


def add_step_hook(model, optimizer):
    optimizer.register_step_pre_hook(lambda *_: model[0].weight.grad.mul_(0.5) is None or None)


@pytest.mark.parametrize("add_hook", [add_gradient_hook, add_step_hook])
def test_hooks_added_later_are_honoured(add_hook):
    twins = Twins(mlp(), sgd, options=LENIENT)
    twins.run(batches(2))
    for pair in zip(twins.models, twins.optimizers, strict=True):
        add_hook(*pair)
    with pytest.warns(FallbackWarning, match="hook"):
        twins.run(batches(2))


def hook_the_accumulator(model):
    model.node = torch.autograd.graph.get_gradient_edge(model[0].weight).node
    model.node.register_prehook(lambda grads: (grads[0] * 0.5,))


def step_a_layer_in_the_backward(model):
    model[2].bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "data", p.data - p.grad))


def hook_a_module(model):
    model[2].register_full_backward_hook(lambda module, grads, _: (grads[0] * 0.5,))


@pytest.mark.slow
@pytest.mark.parametrize(
    "add_hook", [hook_the_accumulator, step_a_layer_in_the_backward, hook_a_module]
)
def test_other_hooks_of_the_backward_pass(add_hook):
    twins = Twins(mlp(), lambda model: sgd(model[0]), options=LENIENT)
    for model in twins.models:
        add_hook(model)
    with pytest.warns(FallbackWarning, match="hook"), counted() as grown:
        for batch in batches(2):
            twins.close(twins.step(*batch), twins.eager(*batch))
    twins.assert_same_state()
    assert grown.xla_calls > 0


@pytest.mark.slow
def test_a_hook_on_an_activation():
    def loss_fn(model, x, y):
        hidden = model[0](x)
        hidden.register_hook(lambda grad: grad * 0.5)
        return classify(model[2], hidden, y)

    Twins(mlp(), sgd, loss_fn, LENIENT).run(batches(2))


@pytest.mark.slow
def test_a_loss_that_sets_a_gradient():
    def loss_fn(model, x, y):
        model[2].bias.grad = torch.ones(3)
        return classify(model, x, y)

    with pytest.warns(FallbackWarning, match=r"\.grad"):
        Twins(mlp(), sgd, loss_fn, LENIENT).run(batches(2))


@pytest.mark.parametrize("loss_fn", [classify, branching])
@pytest.mark.parametrize("inside", [True, False])
def test_float16_autocast_is_refused(inside, loss_fn):
    def with_autocast(*args):
        with torch.autocast("cpu", torch.float16):
            return loss_fn(*args)

    model = mlp()
    optimizer = sgd(model)
    step = torch2xla.train_step(model, optimizer, with_autocast if inside else loss_fn)
    before = snapshot(model, optimizer)
    for batch in batches(2):
        with (
            torch.autocast("cpu", torch.float16, enabled=not inside),
            pytest.raises(torch2xla.Error, match="float16 autocast"),
        ):
            step(*batch)
    assert_unchanged(model, optimizer, before)


@pytest.mark.slow
def test_float16_autocast_may_serve_a_teacher():
    teacher = mlp()

    def loss_fn(model, x, y):
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            target = teacher(x)
        return F.mse_loss(model(x), target.float())

    twins = Twins(mlp(), sgd, loss_fn)
    twins.tolerances = {"rtol": 2e-3, "atol": 1e-3}
    twins.run(batches(1))


def test_gradients_reach_work_done_before_the_call():
    twins = Twins(mlp(), sgd, lambda m, h, y: classify(m[2], h, y), LENIENT)
    [(x, y)] = batches(1)
    with pytest.warns(FallbackWarning, match="autograd history"):
        twins.step(twins.models[0][0](x), y)
    twins.eager(twins.models[1][0](x), y)
    twins.assert_same_state()


def test_parameters_that_share_memory():
    twins = Twins(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), sgd, options=LENIENT)
    for model in twins.models:
        model[1].weight.data = model[0].weight.data
    with pytest.warns(FallbackWarning, match="shares its memory"):
        twins.run(batches(2))


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda m, x, y: m(x), "not one real number"),
        (lambda m, x, y: {"loss": m(x).sum()}, "did not return a tensor"),
        (lambda m, x, y: None, "did not return a tensor"),
        (lambda m, x, y: m(x).sum().detach(), "does not depend on any parameter"),
    ],
)
def test_a_bad_loss(loss_fn, message):
    with pytest.raises(torch2xla.Error, match=message):
        Twins(mlp(), sgd, loss_fn, LENIENT).step(*batches(1)[0])


def test_an_optimizer_of_another_model():
    with pytest.raises(torch2xla.Error, match="optimizer's parameters"):
        torch2xla.train_step(mlp(), sgd(mlp()), classify)(*batches(1)[0])


@pytest.mark.parametrize(
    "bad",
    [{"accumulate": 0}, {"accumulate": 1.5}, {"max_grad_norm": -1}, {"freeze": True}, {"x": 1}],
)
def test_bad_arguments(bad):
    model = mlp()
    with pytest.raises(torch2xla.Error, match=next(iter(bad))):
        torch2xla.train_step(model, sgd(model), classify, **bad)


@pytest.mark.parametrize(
    "view", [torch.Tensor.detach, lambda w: torch.from_numpy(w.detach().numpy())]
)
def test_an_argument_that_is_a_view_of_a_weight_in_a_later_call(view):
    model = nn.Linear(64, 64, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    step = torch2xla.train_step(model, optimizer, lambda m, t: (m.weight * t.t()).sum() / 4)
    with on_xla():
        for _ in range(4):
            step(torch.zeros(64, 64))
    before = model.weight.detach().clone()
    with pytest.warns(FallbackWarning, match="shares its memory"):
        step(view(model.weight))
    torch.testing.assert_close(model.weight, before - before.t() / 4)


def test_a_constant_tensor_in_the_loss():
    table = torch.compiler.assume_constant_result(lambda: torch.arange(2.0))
    model = nn.Linear(2, 2)
    bias, optimizer = model.bias.detach().clone(), torch.optim.SGD(model.parameters(), 1.0)
    with on_xla():
        torch2xla.train_step(model, optimizer, lambda m, x: (m(x) * table()).sum())(torch.ones(2))
    torch.testing.assert_close(model.bias, bias - torch.arange(2.0))


@pytest.mark.parametrize("kind", [torch.optim.Rprop, torch.optim.ASGD, torch.optim.NAdam])
def test_a_parameter_with_no_dimensions(kind):
    def loss_fn(model, x):
        return (model["scale"] * model["row"] * x).sin().sum()

    def make():
        weights = {"scale": torch.tensor(1.0), "row": torch.arange(2.0)}
        model = nn.ParameterDict({name: nn.Parameter(w) for name, w in weights.items()})
        return model, kind(model.parameters())

    (ours, optimizer), (theirs, eager) = make(), make()
    step = torch2xla.train_step(ours, optimizer, loss_fn)
    for x in torch.randn(4, 2) * 3:
        with on_xla():
            step(x)
        eager.zero_grad()
        loss_fn(theirs, x).backward()
        eager.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_loss_with_a_check_of_linalg():
    def loss_fn(model, x, y):
        logits = model(x)
        return torch.linalg.cholesky(logits.T @ logits + torch.eye(3)).sum()

    Twins(mlp(), sgd, loss_fn).run(batches(2))
