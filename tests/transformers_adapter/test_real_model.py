"""It downloads 2.7 GB, so only `make test-model` runs it."""

import pytest
import torch
import torch.distributed as dist

from lplb_ext import training
from lplb_ext.transformers import balance
from tests.processes import on_ranks
from tests.transformers_adapter.models import transformers

PROMPTS = "Why is the sky blue?", "Write a Python function that reverses a linked list."


@pytest.fixture
def name(request):
    return request.config.getoption("--model") or pytest.skip("needs --model")


@on_ranks(2)
def test_a_real_model_gives_the_same_greedy_tokens(device, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": PROMPTS[dist.get_rank()]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    options = {**prompt.to(device), "max_new_tokens": 32 + 8 * dist.get_rank(), "do_sample": False}
    expected = model.generate(**options)
    assert len(expected[0].unique()) > 30
    balance(model, redundant=4)
    assert torch.equal(model.generate(**options), expected)
    assert training.rebalance(model) > 0
    assert torch.equal(model.generate(**options), expected)
