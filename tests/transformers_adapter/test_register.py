"""The library's own sharded models: with "lplb" against "all_to_all", and against one process."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import parametrize

import lplb_ext
from tests.parallel.borrowing import copies_made, whole
from tests.parallel.models import assert_close
from tests.processes import on_ranks
from tests.transformers_adapter.models import KINDS, tiny, trainer_for, transformers, with_lora


def load(kind, folder, implementation, **sizes):
    if dist.get_rank() == 0 and not (folder / kind).exists():
        tiny(kind).save_pretrained(folder / kind, save_original_format=False)
    dist.barrier()
    lplb_ext.transformers.register(min_tokens=0, target_imbalance=1)
    config = transformers.DistributedConfig(ep_implementation=implementation, **sizes)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / kind, distributed_config=config, use_kernels=False
    )
    for module in model.modules():
        if isinstance(module, lplb_ext.BalancedExperts):
            module.balancer.record()
    return model


def train(model, device, folder):
    """accelerate has no tensor parallelism on a CPU, so that gets a plain loop."""
    if model.config.distributed_config.tp_size == 1:
        return trainer_for(model, device, folder).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    random = torch.Generator().manual_seed(dist.get_rank() // 2)
    for ids in torch.randint(3, 9, (3, 3, 11), generator=random).to(device):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()


def weights_of(model):
    return {name: whole(weight.detach()).clone() for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    ("kind", "sizes", "options"),
    [
        ("qwen3_moe", {"fsdp_size": 4, "ep_size": 2}, {}),
        ("gpt_oss", {"fsdp_size": 4, "ep_size": 4}, {"gradient_checkpointing": True}),
        ("mixtral", {"fsdp_size": 4, "ep_size": 4}, {"gradient_accumulation_steps": 2}),
    ],
    ids=["replicas", "own code", "accumulation"],
)
@on_ranks(4)
def test_the_stock_trainer_gives_the_weights_of_all_to_all(device, tmp_path, kind, sizes, options):
    trained = {}
    for implementation in "all_to_all", "lplb":
        model = load(kind, tmp_path, implementation, **sizes)
        before = weights_of(model)
        (trainer := trainer_for(model, device, tmp_path, **options)).train()
        trained[implementation] = weights_of(model)
    assert_close(trained["lplb"], trained["all_to_all"], 1e-5)
    experts = [name for name in before if "experts" in name]
    assert all((trained["lplb"][name] - before[name]).abs().max() > 1e-3 for name in experts)
    assert copies_made(model) > 0

    trainer.save_model(tmp_path / "saved")
    dist.barrier()
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", use_kernels=False)
    assert_close(weights_of(saved), trained["lplb"], 0)


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(2)
def test_logits_and_gradients_are_those_of_one_process(device, tmp_path, kind):
    model, plain = load(kind, tmp_path, "lplb", fsdp_size=2, ep_size=2), tiny(kind).eval()
    batches = torch.randint(3, 6, (2, 3, 9), generator=torch.Generator().manual_seed(0))
    expected = [plain(ids, labels=ids) for ids in batches]
    ((expected[0].loss + expected[1].loss) / 2).backward()
    found = model(ids := batches[dist.get_rank()].to(device), labels=ids)
    found.loss.backward()
    assert_close(found.logits, expected[dist.get_rank()].logits, 1e-4)
    gradients = (
        {name: whole(w.grad) for name, w in one.named_parameters() if w.grad is not None}
        for one in (model, plain)
    )
    assert_close(*gradients, 1e-4)
    assert copies_made(model) > 0


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("sizes", [{"fsdp_size": 2}, {"tp_size": 2}], ids=str)
@on_ranks(2)
def test_lora_trains_as_with_all_to_all(device, tmp_path, kind, sizes):
    trained = {}
    for implementation in "all_to_all", "lplb":
        model = load(kind, tmp_path, implementation, ep_size=2, **sizes)
        model = with_lora(model, target_modules=["q_proj", "v_proj"])
        before = weights_of(model)
        train(model, device, tmp_path)
        trained[implementation] = weights_of(model)
    assert_close(trained["lplb"], trained["all_to_all"], 1e-5)
    adapters = [name for name in before if "lora_" in name]
    assert adapters
    assert all((trained["lplb"][name] - before[name]).abs().max() > 1e-4 for name in adapters)
    assert copies_made(model) > 0


class LowRank(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.left = torch.nn.Parameter(weight.detach()[:, :, :2].clone())
        self.right = torch.nn.Parameter(weight.detach()[:, :2].clone())

    def forward(self, weight):
        return weight + self.left @ self.right


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@on_ranks(2)
def test_a_low_rank_parametrization_of_the_experts(device, tmp_path, kind):
    """PEFT's own cannot take sharded experts yet, with any implementation."""
    ids, gradients = torch.randint(3, 6, (3, 9), generator=torch.Generator().manual_seed(0)), []
    for model in load(kind, tmp_path, "lplb", tp_size=2, ep_size=2), tiny(kind).to(device).eval():
        experts = model.model.layers[1].mlp.experts
        adapter = LowRank(experts.down_proj)
        parametrize.register_parametrization(experts, "down_proj", adapter)
        model(ids.to(device), labels=ids.to(device)).loss.backward()
        gradients.append([whole(factor.grad) for factor in adapter.parameters()])
    assert_close(*gradients, 1e-4)


@pytest.mark.parametrize("ep_size", [2, 4])
@on_ranks(4)
def test_tensor_parallelism_trains_as_with_all_to_all(device, tmp_path, ep_size):
    trained = {}
    for implementation in "all_to_all", "lplb":
        model = load("mixtral", tmp_path, implementation, fsdp_size=2, tp_size=2, ep_size=ep_size)
        train(model, device, tmp_path)
        trained[implementation] = weights_of(model)
    assert_close(trained["lplb"], trained["all_to_all"], 1e-5)
    assert copies_made(model) > 0


@on_ranks(2)
def test_generating_with_tensor_parallelism(device, tmp_path):
    model = load("qwen3_moe", tmp_path, "lplb", tp_size=2, ep_size=2)
    prompt = torch.tensor([[5, 6, 7]])  # each later step has no token for one of the ranks
    expected = tiny("qwen3_moe").eval().generate(prompt, max_new_tokens=5)
    assert torch.equal(model.generate(prompt.to(device), max_new_tokens=5).cpu(), expected)


def test_a_wrong_option_is_refused_at_once():
    with pytest.raises(TypeError, match="redundant"):
        lplb_ext.transformers.register(redundant=2)
