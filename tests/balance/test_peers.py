"""The kernels' own exchange, with the ranks in one process."""

import numpy as np
import pytest
import torch

from lplb_ext import Balancer
from tests.balance.checks import balancer_for, expected_routes, random_case
from tests.balance.peers import LocalPeers
from tests.judge.loads import deal
from tests.processes import run_python


@pytest.mark.sanitize
@pytest.mark.parametrize(("ranks", "picks"), [(3, 500), (40, 30_000)])
@pytest.mark.parametrize("fill_empty", [False, True])
def test_one_rank_among_peers_that_have_sent(cuda, ranks, picks, fill_empty):
    """It needs no two kernels at once, and so runs under the sanitizers."""
    peers, own = LocalPeers(ranks, 3 * ranks), 1
    for call in range(1, 6):
        case = random_case(ranks, 5, 3 * ranks, picks, seed=call, empty_share=0.6)
        sizes = np.random.default_rng(0).multinomial(
            picks, np.r_[1, ranks, [1] * (ranks - 2)] / (2 * ranks - 1)
        )
        ids = [torch.tensor(part) for part in deal(case, 0, sizes)]
        plain = balancer_for(case, "cpu", fill_empty=fill_empty)
        rows = torch.stack([plain.count(part, checksum=True) for part in ids]).to(cuda)
        rows = rows & (2**31 - 1) | -(2**31) * ((call + 1) // 2 % 2)
        sets = [inbox[-2 * rows.numel() :].view(2, ranks, -1)[call % 2] for inbox in peers.inboxes]
        others = torch.arange(ranks) != own
        sets[own][others] = rows[others]
        route = peers.balancer(case.phy2log, own, fill_empty=fill_empty).route(ids[own].to(cuda))
        expected = expected_routes(case, ids, fill_empty=fill_empty)[own]
        torch.testing.assert_close(route, expected, check_device=False)
        assert all(torch.equal(received[own], rows[own]) for received in sets)


@pytest.mark.parametrize("first_call", [0, -60], ids=["fresh", "about to wrap"])
def test_many_replays_of_layers_that_share_inboxes_while_ranks_run_ahead(cuda, first_call):
    layers = [random_case(4, 6, 16, picks=9000, seed=seed) for seed in range(3)]
    ids = [[torch.tensor(part) for part in deal(c, 0, [6000, 80, 0, 2920])] for c in layers]
    expected = [expected_routes(*layer) for layer in zip(layers, ids, strict=True)]
    peers, wrong = LocalPeers(4, 16), torch.zeros(4, 1, dtype=torch.int64, device=cuda)
    for inbox in peers.inboxes:
        inbox[0] = first_call
    steps = [
        [
            (
                peers.balancer(case.phy2log, rank),
                ids[i][rank].cuda(),
                [t.cuda() for t in expected[i][rank]],
            )
            for i, case in enumerate(layers)
        ]
        for rank in range(4)
    ]

    def walk(rank):
        for balancer, own_ids, right in steps[rank]:
            for found, wanted in zip(balancer.route(own_ids), right, strict=True):
                wrong[rank] += (found != wanted).sum()

    graphs, _ = peers.capture(walk)
    torch.cuda._sleep(1)  # a kernel cannot be loaded while another waits for it
    torch.cuda.synchronize()
    for delays in np.random.default_rng(0).choice([0, 0, 300_000], size=(100, 4)).tolist():
        for graph, stream, delay in zip(graphs, peers.streams, delays, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(delay)
                graph.replay()
    torch.cuda.synchronize()
    assert not wrong.any()
    assert [int(inbox[0]) for inbox in peers.inboxes] == [first_call + 300] * 4


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("routes", [False, True])
def test_a_compiled_rank_with_no_rows_still_sends_its_counts(cuda, routes):
    peers = LocalPeers(1, 2)
    balancer = peers.balancer([0, 1], 0)
    slots = (lambda ids: balancer.route(ids).slots) if routes else balancer
    compiled = torch.compile(lambda ids: slots(ids) // 2, fullgraph=True)
    for calls, rows in enumerate([0, 0, 3], 1):
        compiled(torch.zeros(rows, 2, dtype=torch.int64, device=cuda))
        assert peers.inboxes[0][0] == calls


FAILURES = {
    "a rank did not send its counts within peer_timeout": (
        "LocalPeers(2, 2, timeout=0.2).balancer([0, 1], 0)(ids)"
    ),
    "differ in phy2log": (
        "p = LocalPeers(2, 2); b = p.balancer([0, 1], 0), p.balancer([1, 0], 1)\n"
        "graphs, _ = p.capture(lambda rank: b[rank](ids))\n"
        "for graph, stream in zip(graphs, p.streams):\n"
        "    with torch.cuda.stream(stream): graph.replay()"
    ),
    "phy2log leaves an expert without a slot": (
        "b = Balancer([0, 1], 2).cuda(); b.phy2log.zero_(); b(ids)"
    ),
}


@pytest.mark.parametrize("message", FAILURES)
def test_what_only_the_gpu_can_see_ends_in_an_error(cuda, message):
    """In a process of its own, since CUDA is of no use afterwards."""
    program = (
        "from tests.balance.peers import *\n"
        f"ids = torch.tensor([0, 1]).cuda()\n{FAILURES[message]}\ntorch.cuda.synchronize()"
    )
    done = run_python("-c", program)
    assert done.returncode == 1
    assert message in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exchange": "nccl"}, "exchange is 'nccl', but needs to be"),
        ({"exchange": "peer"}, "needs an exchange_group"),
        ({"peer_timeout": 0}, "peer_timeout is 0, but needs to be from"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        Balancer([0, 1], 2, **options)
