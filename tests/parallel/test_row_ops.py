"""Layout, scatter and combine against sorting and indexing."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from lplb_ext.parallel.layout import Layout

REALS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
OTHERS = [torch.float8_e4m3fn, torch.uint8, torch.bool, torch.int64, torch.complex128]


def random_slots(tokens, top_k, slots, seed=0):
    """Some are past either end."""
    return torch.randint(-1, slots + 1, (tokens, top_k), generator=torch.manual_seed(seed))


def sorted_layout(slots, num_slots, valid=None):
    keys = slots.where((slots >= 0) & (slots < num_slots), num_slots)
    keys[len(keys) if valid is None else valid :] = num_slots
    rows = keys.flatten().argsort(stable=True).argsort().view(keys.shape)
    ends = keys.flatten().bincount(minlength=num_slots + 1)[:-1].cumsum(0)
    return rows.where(keys < num_slots, -1).int(), ends.int()


def strided(tensor, kind):
    """The same values, in rows that are apart, misaligned or transposed."""
    if kind == "transposed":
        return tensor.T.contiguous().T
    margin = {"plain": 0, "apart": 16, "misaligned": 1}[kind]
    wider = tensor.new_empty(len(tensor), margin + tensor.shape[1])
    return wider[:, margin:].copy_(tensor)


STRIDES = st.sampled_from(["plain", "apart", "misaligned", "transposed"])
WIDTHS = st.sampled_from([0, 1, 3, 16, 48, 131, 1040, 2304])


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("tokens", "top_k", "slots"),
    [(0, 2, 3), (3, 0, 1), (5, 3, 1), (129, 8, 16), (700, 3, 4096), (9000, 8, 257)],
)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_layout_is_a_stable_sort(device, tokens, top_k, slots, dtype):
    given = random_slots(tokens, top_k, slots).to(dtype)
    for valid in None, tokens // 3, torch.tensor(tokens // 2, device=device):
        expected = sorted_layout(given, slots, None if valid is None else int(valid))
        found = Layout.of(strided(given.to(device), "transposed"), slots, valid)
        assert_close(tuple(found), expected, check_device=False)


@given(st.integers(0, 9), st.integers(0, 10), WIDTHS, st.sampled_from(REALS + OTHERS), STRIDES)
def test_scatter_copies_bits_and_clears_the_other_rows(device, tokens, top_k, width, dtype, stride):
    layout = Layout.of(random_slots(tokens, top_k, 4).to(device), 4)
    bits = torch.randint(0, 2 if dtype == torch.bool else 256, (tokens, 1 + width, dtype.itemsize))
    bits = bits.to(device, torch.uint8)[:, 1:]
    num_rows, has_row = tokens * top_k + 3, layout.rows >= 0
    expected = bits.new_zeros(num_rows, *bits.shape[1:])
    expected[layout.rows[has_row]] = bits[has_row.nonzero()[:, 0]]
    found = layout.scatter(strided(bits.view(dtype)[..., 0], stride), num_rows)
    assert (found.dtype, found.shape) == (dtype, (num_rows, width))
    assert found.numel() == 0 or torch.equal(found.view(torch.uint8), expected.flatten(1))


def check_combine(device, tokens, top_k, width, dtype, stride, gates_dtype):
    layout = Layout.of(random_slots(tokens, top_k, 4).to(device), 4)
    has_row = layout.rows >= 0
    outputs = torch.randn(tokens * top_k + 2, width).to(device, dtype)
    outputs[layout.ends[-1] :] = torch.nan
    gates = torch.randn(tokens, top_k).to(device, gates_dtype).where(has_row, torch.nan)
    d_y = torch.randn(tokens, width).to(device, dtype)

    exact = [tensor.double().nan_to_num().requires_grad_() for tensor in (outputs, gates)]
    expected = (exact[0][layout.rows] * (exact[1] * has_row)[..., None]).sum(1)
    given = [strided(tensor, stride).requires_grad_() for tensor in (outputs, gates)]
    y = layout.combine(*given)
    assert y.dtype == dtype
    found = y, *torch.autograd.grad(y, given, strided(d_y, stride))
    right = expected, *torch.autograd.grad(expected, exact, d_y.double())
    for ours, theirs in zip(found, right, strict=True):
        # One rounding of the result, after sums in float32 or float64.
        noise = 1e-11 if dtype == torch.float64 else 1e-6 * (4 + width**0.5)
        tolerance = max(torch.finfo(ours.dtype).eps, noise)
        assert_close(ours.double(), theirs, rtol=tolerance, atol=noise)


@given(
    st.integers(0, 9),
    st.integers(0, 10),
    WIDTHS,
    st.sampled_from(REALS),
    STRIDES,
    st.sampled_from(REALS),
)
def test_combine_and_its_gradients(device, tokens, top_k, width, dtype, stride, gates_dtype):
    check_combine(device, tokens, top_k, width, dtype, stride, gates_dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("width", [5, 1040])
def test_each_type_and_vector_size(device, dtype, width):
    check_combine(device, 7, 9, width, dtype, "plain", dtype)
    layout = Layout.of(random_slots(7, 9, 4).to(device), 4)
    for kind in dtype, torch.float8_e5m2:
        x = torch.ones(7, width, device=device).to(kind).requires_grad_()
        layout.scatter(x, 70).backward(torch.ones(70, width, device=device).to(kind))
        picks = (layout.rows >= 0).sum(1, keepdim=True).to(kind)
        assert_close(x.grad.float(), picks.float().expand(7, width))


def test_the_sum_is_taken_in_float32(device):
    layout = Layout.of(torch.zeros(1, 257, dtype=torch.int32, device=device), 1)
    outputs = torch.ones(257, 8, dtype=torch.bfloat16, device=device)
    outputs[0] = 256  # in bfloat16, 256 + 1 is 256
    assert layout.combine(outputs).unique().tolist() == [512]


def test_opcheck_and_gradcheck(device):
    slots, ops = random_slots(5, 3, 4).to(device), torch.ops.lplb
    layout = Layout.of(slots, 4)
    x, outputs, gates, by_row = (
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in [(5, 6), (15, 6), (5, 3), (15, 1)]
    )
    weight = torch.randn(4, 2, 6, dtype=torch.float64, device=device, requires_grad=True)
    activation = outputs.detach(), by_row.detach(), layout.ends.new_tensor([15])
    for op, arguments in [
        (ops._lay_out_picks, (slots, 4, 3, None, 3)),
        (ops._lay_out_and_record, (slots, 4, 4, None, None, True, slots.new_zeros(3, 4))),
        (ops._scatter_with_gates, (x.detach(), gates.detach(), *layout, 15)),
        (ops._scatter_rows, (x, *layout, 15)),
        (ops._combine_rows, (outputs, *layout, gates)),
        (ops._combine_rows, (outputs, *layout, None)),
        (ops._activate_rows, activation),
        (ops._activate_rows_backward, (outputs.detach()[:, :3], *activation)),
        (ops._linear_by_slot, (outputs, weight, layout.ends)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}
        if getattr(arguments[0], "requires_grad", False):
            assert torch.autograd.gradcheck(op, arguments)


def test_more_than_two_to_the_31_elements(cuda):
    tokens, top_k, width = 2**15, 9, 2**13
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    layout = Layout.of(torch.randint(0, 8, (tokens, top_k), device=cuda), 8)
    x = torch.randint(-8, 8, (tokens, width), device=cuda, dtype=torch.int8).bfloat16()
    rows = layout.scatter(x, tokens * top_k)
    assert rows.numel() > 2**31
    assert torch.equal(layout.combine(rows), x * top_k)
    ones = torch.ones(len(rows), 1, device=cuda)
    last = torch.ops.lplb._activate_rows(rows, ones, layout.ends)[-5:]
    left, right = rows[-5:].float().chunk(2, 1)
    assert_close(last, (torch.nn.functional.silu(left) * right).bfloat16())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: Layout.of(torch.ones(2, 2), 2), "topk_ids has dtype float32"),
        (lambda layout: layout.scatter(torch.ones(3, 4), 4), r"x has shape \(3, 4\)"),
        (lambda layout: layout.combine(torch.ones(4, 4).int()), "the rows are int32"),
        (lambda layout: layout.combine(torch.ones(4, 4), torch.ones(2)), "gates has shape"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(Layout.of(torch.zeros(2, 2, dtype=torch.int32), 1))
