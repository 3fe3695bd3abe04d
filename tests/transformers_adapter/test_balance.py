"""Balanced models against the unchanged ones."""

import pytest
import torch
import torch.distributed as dist

import lplb_ext
from lplb_ext import ExpertParallel, training
from lplb_ext.transformers import balance
from tests.parallel.models import assert_close, run_on_ranks
from tests.processes import output_of
from tests.transformers_adapter.models import KINDS, tiny, transformers


def tokens_of(rank, device):
    random = torch.Generator().manual_seed(rank)
    return torch.randint(3, 64, (2 + rank, 9 - 2 * rank), generator=random).to(device)


def gradients_by_name(model):
    """Through the state, which has the unchanged model's names and the experts in order."""
    for weight in model.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    return model.state_dict()


def check_logits_and_gradients(device, folder):
    variants = [(kind, {}, {}) for kind in KINDS] + [
        ("mixtral", {"experts_implementation": "eager"}, {"fill_empty": True}),
        ("qwen3_moe", {"experts_implementation": "grouped_mm"}, {"fill_empty": True, "tile": 2}),
    ]
    for kind, loading, options in variants:
        plain, model = (tiny(kind, **loading).to(device) for _ in range(2))
        balance(model, redundant=2, **options)
        if options:
            model.gradient_checkpointing_enable()
        expected = [plain(ids := tokens_of(rank, device), labels=ids) for rank in range(2)]
        ((expected[0].loss + expected[1].loss) / 2).backward()
        found = model(ids := tokens_of(dist.get_rank(), device), labels=ids)
        found.loss.backward()
        training.sync_gradients(model)
        assert_close(found.logits, expected[dist.get_rank()].logits, 1e-4)
        assert_close(gradients_by_name(model), gradients_by_name(plain), 1e-4)


def check_generating_training_and_saving(device, folder):
    rank = dist.get_rank()
    for kind in "qwen3_moe", "mixtral", "deepseek_v3":
        plain, model = tiny(kind).to(device), balance(tiny(kind), redundant=4).to(device)
        layers = [module for module in model.modules() if isinstance(module, ExpertParallel)]
        assert {len(weight) for layer in layers for weight in layer.parameters()} == {6}
        ours, theirs = (torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, plain))
        for _ in range(2):
            ours.zero_grad(), theirs.zero_grad()
            model(ids := tokens_of(rank, device), labels=ids).loss.backward()
            training.sync_gradients(model, average=False)
            sum(plain(ids := tokens_of(r, device), labels=ids).loss for r in range(2)).backward()
            ours.step(), theirs.step()
            training.rebalance(model, ours)
        layers[0].move(layers[0].balancer.phy2log.flip(0), ours)

        prompt, options = tokens_of(rank, device), {"max_new_tokens": 3 + 4 * rank}
        expected = plain.eval().generate(prompt, **options)
        assert torch.equal(model.eval().generate(prompt, **options), expected)

        model.save_pretrained(folder / kind)
        dist.barrier()
        saved, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder / kind, output_loading_info=True, use_kernels=False
        )
        assert not any(report.values())
        assert_close(saved.state_dict(), plain.state_dict(), 1e-4)
        other = balance(tiny(kind), redundant=0).to(device)
        other.load_state_dict(saved.state_dict())
        assert torch.equal(other.eval().generate(prompt, **options), expected)


def check_experts_that_do_not_divide(device, folder):
    model = tiny("mixtral")
    message = (
        "8 experts and 1 spare slots cannot be shared equally among 2 ranks; redundant=2 would"
    )
    with pytest.raises(ValueError, match=message):
        balance(model, redundant=1)
    assert_close(model.state_dict(), tiny("mixtral").state_dict(), 0)


def test_on_two_ranks(device, tmp_path):
    checks = [value for name, value in globals().items() if name.startswith("check_")]
    run_on_ranks(2, tmp_path, device, checks)


def test_one_process_needs_no_group_and_records(tmp_path):
    plain, model = tiny("mixtral"), balance(tiny("mixtral"), redundant=1)
    ids = tokens_of(0, "cpu")
    assert_close(model(ids).logits, plain(ids).logits, 1e-4)
    lplb_ext.save_loads(model, tmp_path / "loads.npz")
    totals = [m.recording.total.sum() for m in model.modules() if isinstance(m, lplb_ext.Balancer)]
    assert totals == [2 * ids.numel()] * 3


def test_the_id_after_the_last_expert_is_skipped():
    plain, model = (tiny("mixtral", experts_implementation="eager") for _ in range(2))
    batch = torch.randn(3, 32), torch.tensor([[8, 0], [8, 8], [7, 8]]), torch.ones(3, 2)
    found, expected = (
        m.model.layers[0].mlp.experts(*batch) for m in (balance(model, redundant=2), plain)
    )
    assert_close(found, expected, 1e-5)


def test_what_is_refused():
    with torch.device("meta"):
        unloaded = tiny("mixtral")
    for model, options, message in [
        (tiny("llama"), {}, "LlamaForCausalLM has no MoE layer"),
        (balance(tiny("mixtral"), redundant=0), {}, "balanced already"),
        (unloaded, {}, "on the meta device"),
        (tiny("mixtral"), {"fill_empty": True}, "redundant is 0, but needs to be from 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            balance(model, redundant=0, **options)
    with pytest.raises(TypeError, match="needs to be a PreTrainedModel"):
        balance(torch.nn.Linear(1, 1), redundant=0)


def test_importing_the_package_imports_no_framework():
    program = """
import sys, lplb_ext.cli.main, lplb_ext.integrations.vllm, lplb_ext.sglang.plugin
lplb_ext.transformers.balance
print({"transformers", "vllm", "sglang", "torch._dynamo"} & set(sys.modules))
"""
    assert output_of("-c", program).strip() == "set()"
