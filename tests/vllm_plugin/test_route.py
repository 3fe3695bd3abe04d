"""The route alone, which needs no vLLM and so also runs beside a GPU's own torch."""

from types import SimpleNamespace
from unittest.mock import Mock

import torch

from lplb_ext import Balancer
from lplb_ext.integrations import vllm
from lplb_ext.integrations.serving import DEEPSEEK_V3_EXPERT
from lplb_ext.integrations.vllm import _Route, _Senders


def layer_state(device):
    return SimpleNamespace(
        expert_load_view=torch.zeros(4, dtype=torch.int32, device=device),
        should_record_tensor=torch.ones((), dtype=torch.bool, device=device),
        num_unpadded_tokens_tensors=[torch.tensor(3, dtype=torch.int32, device=device)],
    )


def test_it_records_and_follows_the_table_also_in_a_graph(device):
    state = layer_state(device)
    route = _Route(Balancer([0, 1, 0, 2], 2).to(device), _Senders(), 1, state, lambda: 0)
    ids = torch.tensor([[0], [0], [-1], [1]], dtype=torch.int32, device=device)
    assert route(ids).flatten().tolist() in ([0, 0, -1, 1], [2, 2, -1, 1])
    assert state.expert_load_view[[0, 2]].sum() == state.expert_load_view.sum() == 2

    def call():
        return route(ids)

    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            slots = route(ids)

        def call():
            return graph.replay() or slots

    route.balancer.phy2log.copy_(torch.tensor([1, 2, 2, 0]))
    state.should_record_tensor.fill_(False)
    assert call().flatten().tolist() == [3, 3, -1, 0]
    assert state.expert_load_view.sum() == 2


def test_a_large_batch_exchanges_counts_unless_it_is_captured(device, monkeypatch):
    monkeypatch.setattr(vllm, "_tokens_of_an_eager_step", lambda: 20_000)
    group = Mock(rank_in_group=0)
    group.all_gather.side_effect = lambda own, dim: own.repeat(2, 1)
    state, balancer = layer_state(device), Balancer([0, 1, 0, 2], 2).to(device)
    route = _Route(balancer, _Senders(2, 0, group), DEEPSEEK_V3_EXPERT, state, lambda: 0)
    ids = torch.zeros(10_000, 1, dtype=torch.int32, device=device)
    assert route(ids).unique().tolist() == [0]  # the other rank's picks fill the other copy
    assert state.expert_load_view.tolist() == [3, 0, 0, 0]
    if device == "cuda":
        balancer.expect([1, 0, 0])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            slots = route(ids)
        graph.replay()
        assert slots.unique().tolist() == [0, 2]
    group.all_gather.assert_called_once()
