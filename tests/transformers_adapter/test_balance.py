"""Balanced models against the unchanged ones."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import lplb_ext
from lplb_ext import ExpertParallel, training
from lplb_ext.parallel.swiglu import is_swiglu
from lplb_ext.transformers import balance
from tests.parallel.models import assert_close
from tests.processes import on_ranks, output_of
from tests.transformers_adapter.models import KINDS, tiny, trainer_for, transformers, with_lora


def tokens_of(rank, device):
    random = torch.Generator().manual_seed(rank)
    return torch.randint(3, 64, (2 + rank, 9 - 2 * rank), generator=random).to(device)


def gradients_by_name(model):
    """Through the state, which has the unchanged model's names and the experts in order."""
    for weight in model.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    return model.state_dict()


VARIANTS = {
    **{kind: (kind, {}, {}) for kind in KINDS},
    "eager": ("gpt_oss", {"experts_implementation": "eager"}, {"fill_empty": True}),
    "tiles": ("qwen3_moe", {}, {"fill_empty": True, "tile": 2}),
}


@pytest.mark.parametrize("variant", VARIANTS)
@on_ranks(2)
def test_logits_and_gradients_of_a_deep_copy(device, variant):
    kind, loading, options = VARIANTS[variant]
    plain, original = (tiny(kind, **loading).to(device) for _ in range(2))
    model = copy.deepcopy(balance(original, redundant=2, **options))
    for weight in original.parameters():
        torch.nn.init.zeros_(weight)
    if options:
        model.gradient_checkpointing_enable()
    expected = [plain(ids := tokens_of(rank, device), labels=ids) for rank in range(2)]
    ((expected[0].loss + expected[1].loss) / 2).backward()
    found = model(ids := tokens_of(dist.get_rank(), device), labels=ids)
    found.loss.backward()
    training.sync_gradients(model)
    assert all(weight.grad is None for weight in original.parameters())
    assert_close(found.logits, expected[dist.get_rank()].logits, 1e-4)
    assert_close(gradients_by_name(model), gradients_by_name(plain), 1e-4)


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "deepseek_v3"])
@on_ranks(2)
def test_generating_training_and_saving(device, tmp_path, kind):
    rank = dist.get_rank()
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
        training.rebalance(model)
    layers[0].move(layers[0].balancer.phy2log.flip(0), ours)

    prompt, options = tokens_of(rank, device), {"max_new_tokens": 3 + 4 * rank}
    expected = plain.eval().generate(prompt, **options)
    assert torch.equal(model.eval().generate(prompt, **options), expected)

    model.save_pretrained(tmp_path)
    dist.barrier()
    saved, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True, use_kernels=False
    )
    assert not any(report.values())
    assert_close(saved.state_dict(), plain.state_dict(), 1e-4)
    other = balance(tiny(kind), redundant=0).to(device)
    other.load_state_dict(saved.state_dict())
    assert torch.equal(other.eval().generate(prompt, **options), expected)


@on_ranks(2)
def test_experts_that_do_not_divide(device):
    model = tiny("mixtral")
    message = (
        "8 experts and 1 spare slots cannot be shared equally among 2 ranks; redundant=2 would"
    )
    with pytest.raises(ValueError, match=message):
        balance(model, redundant=1)
    assert_close(model.state_dict(), tiny("mixtral").state_dict(), 0)


@on_ranks(2)
def test_prefill_in_chunks_needs_as_many_on_each_rank(device):
    plain, model = tiny("mixtral").to(device), balance(tiny("mixtral"), redundant=2).to(device)
    prompt = tokens_of(dist.get_rank(), device)
    with pytest.raises(ValueError, match=r"into \[3, 2\] chunks"):
        model.generate(prompt, max_new_tokens=2, prefill_chunk_size=4)
    found = model.generate(input_ids=prompt, max_new_tokens=2, prefill_chunk_size=5)
    assert torch.equal(found, plain.generate(prompt, max_new_tokens=2))


@on_ranks(2)
def test_the_stock_trainer_is_refused_before_it_loses_an_expert(device, tmp_path):
    model = balance(tiny("mixtral"), redundant=2).to(device)
    with pytest.raises(ValueError, match=r"Trainer and accelerate.*transformers\.register"):
        trainer_for(model, device, tmp_path).train()
    assert_close(model.state_dict(), tiny("mixtral").state_dict(), 0)


@on_ranks(2)
def test_torchs_distributed_checkpoint(device, tmp_path):
    model = balance(tiny("ergo"), redundant=2).to(device)
    dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path)
    for weight in model.parameters():
        torch.nn.init.zeros_(weight)
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert_close(model.state_dict(), tiny("ergo").state_dict(), 0)


def test_an_optimizer_from_before_is_refused():
    model = tiny("mixtral")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    balance(model, redundant=0)(ids := tokens_of(0, "cpu"), labels=ids).loss.backward()
    with pytest.raises(RuntimeError, match=r"Make the optimizer after balance"):
        optimizer.step()


ON_EXPERTS = [
    {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
    {"target_parameters": ["mlp.experts.down_proj"], "target_modules": ["q_proj"]},
    {"target_parameters": ["gate_up_proj"], "target_modules": []},
    {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]},
    {"target_modules": "all-linear"},
]


@pytest.mark.parametrize("targets", ON_EXPERTS, ids=str)
def test_lora_on_the_experts_is_refused_before_and_after(targets):
    message = r"such as LoRA.*transformers\.register"
    with pytest.raises(ValueError, match=message):
        balance(with_lora(tiny("qwen3_moe"), **targets), redundant=0)
    with pytest.raises(ValueError, match=message):
        with_lora(balance(tiny("qwen3_moe"), redundant=0), **targets)


@pytest.mark.parametrize("balances_first", [False, True])
@on_ranks(2)
def test_lora_on_attention_trains_and_needs_a_sync_and_one_seed(device, balances_first):
    def adapted(seed=0):
        options = {"target_modules": ["q_proj"], "seed": seed}
        if balances_first:
            return with_lora(balance(tiny("qwen3_moe"), redundant=2), **options).to(device)
        return balance(with_lora(tiny("qwen3_moe"), **options), redundant=2).to(device)

    plain = with_lora(tiny("qwen3_moe"), target_modules=["q_proj"]).to(device)
    sum(plain(ids := tokens_of(r, device), labels=ids).loss for r in range(2)).backward()
    model, ids = adapted(), tokens_of(dist.get_rank(), device)
    model(ids, labels=ids).loss.backward()
    trained = [[w for w in one.parameters() if w.requires_grad] for one in (model, plain)]
    with pytest.raises(RuntimeError, match="no sync_gradients"):
        torch.optim.SGD(trained[0], 0.1).step()
    training.sync_gradients(model, average=False)
    assert_close(*([weight.grad for weight in weights] for weights in trained), 1e-4)

    (model := adapted(seed=dist.get_rank()))(ids, labels=ids).loss.backward()
    with pytest.raises(ValueError, match=r"lora_A.*the same seed"):
        training.sync_gradients(model)


def with_last_experts(kind, make):
    model = tiny(kind)
    model.model.layers[-1].mlp.experts = make(model.config)
    return model


def tied():
    model = tiny("mixtral")
    first, second, _ = (layer.mlp.experts for layer in model.model.layers)
    second.down_proj = first.down_proj
    return model


def static_fp8():
    from transformers.integrations.finegrained_fp8 import FP8Experts

    return with_last_experts(
        "mixtral", lambda config: FP8Experts(config, activation_scheme="static")
    )


def mxfp4():
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    return with_last_experts("gpt_oss", Mxfp4GptOssExperts)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tiny("llama4_text"), "every expert runs on every token"),
        (static_fp8, "quantized with static scales"),
        (mxfp4, "quantized to MXFP4"),
        (tied, "down_proj is tied"),
    ],
)
def test_models_that_cannot_be_balanced_are_left_unchanged(make, cause):
    model = make()
    before = [(name, id(weight)) for name, weight in model.named_parameters()], repr(model)
    with pytest.raises(ValueError, match=cause):
        balance(model, redundant=0)
    assert before == ([(name, id(w)) for name, w in model.named_parameters()], repr(model))


def test_gated_experts_are_fused_and_others_run_their_own_code():
    def is_fused(kind, **changes):
        model = tiny(kind)
        vars(experts := model.model.layers[-1].mlp.experts)["_modules"].update(changes)
        balance(model, redundant=0)
        return is_swiglu(experts.balanced.compute)

    assert [kind for kind in KINDS if is_fused(kind)] == ["qwen3_moe", "mixtral", "deepseek_v3"]
    assert not is_fused("mixtral", act_fn=torch.nn.GELU())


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
import sys, lplb_ext.cli.main, lplb_ext.integrations.vllm, lplb_ext.integrations.sglang.plugin
lplb_ext.transformers.balance
print({"transformers", "vllm", "sglang", "torch._dynamo"} & set(sys.modules))
"""
    assert output_of("-c", program).strip() == "set()"
