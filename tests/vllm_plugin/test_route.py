"""The route alone, which needs no vLLM and so also runs beside a GPU's own torch."""

from types import SimpleNamespace

import torch

from lplb_ext import Balancer
from lplb_ext.integrations.vllm import _Route, _Senders


def test_it_records_and_follows_the_table_also_in_a_graph(device):
    state = SimpleNamespace(
        expert_load_view=torch.zeros(4, dtype=torch.int32, device=device),
        should_record_tensor=torch.ones((), dtype=torch.bool, device=device),
        num_unpadded_tokens_tensors=[torch.tensor(3, dtype=torch.int32, device=device)],
    )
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
