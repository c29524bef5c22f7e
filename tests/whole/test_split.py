"""Whatever Python does to a split tensor goes as on a plain one, or raises a clear error."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal import MismatchError, ShoalError
from tests.support.splits import check, on_threads, plain, split

SIZES = (3, 0, 2)
WHOLE = torch.arange(20.0, dtype=torch.float64).view(5, 4).sin()


def written_through_a_row(x):
    column, row = x[:, 1], x[3]
    row.zero_()
    column.add_(1)
    return x * 1, column, row


def written_through_numpy(x):
    array = x.numpy()
    array[4] = 7
    x.mul_(2)
    return x.sum(), array, np.asarray(x), torch.from_dlpack(x)


def saved(x):
    torch.save({"x": x.requires_grad_()}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["x"]
    return loaded, loaded.requires_grad, pickle.loads(pickle.dumps(x[:, 1:].detach()))


def copied(x):
    x.requires_grad_().square().sum().backward()
    twin, shallow = copy.deepcopy(x), copy.copy(x)
    twin.data.zero_()
    return x, twin, twin.grad, twin.requires_grad, shallow


def copied_shallowly(x):
    copy.copy(x).zero_()
    return (x,)


def with_attributes(x):
    before = len(vars(x))
    x.source, x.window = [1], x * 2
    twins = copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))
    x.source.append(2)
    kept = [(len(vars(each)), len(each.source), each.window) for each in twins]
    return before, len(vars(x[1:] + 1)), *sum(kept, ())


def with_hooks(x):
    y, seen = x.requires_grad_().tanh(), []
    y.retain_grad()
    y.register_hook(lambda grad: seen.append(grad.norm()) or grad * 2)
    (y.sum() + y.mean()).backward()
    return x.grad, y.grad, *seen


def with_a_plain_leaf(x):
    leaf = torch.ones(5, 4, dtype=x.dtype, requires_grad=True)
    for _ in range(2):
        (x * leaf).square().sum().backward()
    return leaf.grad, type(leaf.grad) is torch.Tensor


def in_inference_mode(x):
    with torch.inference_mode():
        y = F.linear(x, WHOLE).reshape(5, 5, 1).squeeze(-1)
        y[:, 0] = 1
        results = F.cross_entropy(y, torch.arange(5)), x.T.contiguous(), y[2], x.to(x.dtype)
    return *results, y[:, 1:] + 1, y.is_inference()


def under_autocast(x):
    x = x.float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y = F.linear(x, WHOLE.float())
        loss = F.cross_entropy(y, torch.arange(5))
    return y, loss, *torch.autograd.grad(loss, x)


def transformed(x):
    slope = torch.func.grad(lambda each: each.sin().sum())
    return slope(x), torch.vmap(slope)(x), torch.func.jacrev(lambda y: y.sum(0))(x)


def with_new_data(x):
    x.data = WHOLE * 2
    x.data.add_(1)
    x.unsqueeze_(0).transpose_(0, 2)
    return (x,)


def as_the_data_of_a_plain_one(x):
    parameter, y = torch.nn.Parameter(WHOLE * 0), x.requires_grad_().T[1:] * 2
    parameter.data = y
    parameter.data.add_(1)
    return parameter * 1, y * 1, *torch.autograd.grad(y.square().sum(), x)


def freed_and_restored(x):
    y = x * 2
    x.untyped_storage().resize_(0)
    return x.set_(y / 2).add_(1), (y * 0).set_(WHOLE.clone())


def as_the_out_of_a_product(x):
    out = torch.empty_like(x[:, None])
    return torch.matmul(x[:, None], WHOLE[1:], out=out), out


def with_out(x):
    out = torch.empty_like(x)
    return torch.add(x, 1, out=out) is out, out, torch.sum(x, 0, out=torch.empty(4).double())


USES = [
    written_through_a_row,
    written_through_numpy,
    saved,
    copied,
    copied_shallowly,
    with_attributes,
    with_hooks,
    with_a_plain_leaf,
    in_inference_mode,
    under_autocast,
    transformed,
    with_new_data,
    as_the_data_of_a_plain_one,
    freed_and_restored,
    as_the_out_of_a_product,
    with_out,
    lambda x: (x.tolist(), x[4, 1].item(), float(x.max()), bool((x > 2).any()), len(x), *x),
    lambda x: (x.to(torch.float16), x.long(), x.type(torch.int8), x.view(torch.int32), x.cpu()),
    lambda x: (x.data_ptr() == x.untyped_storage().data_ptr() == x[:, 0].data_ptr(),),
    lambda x: (torch.complex(x, x.cos()).pinverse(),),  # Its kernel conjugates lazily.
    lambda x: (x.to_sparse().to_dense(), torch.as_tensor(x), torch.nn.Parameter(x), x[:, :0]),
]


@pytest.mark.parametrize("use", USES)
def test_a_split_tensor_acts_as_a_plain_one(use):
    expected = [*map(plain, use(WHOLE.clone()))]
    for found in on_threads(3, lambda c: [*map(plain, use(split(WHOLE, c, SIZES)))]):
        torch.testing.assert_close(found, expected)


class Scan(torch.Tensor):
    pass


def written_as_a_subclass(x):
    y = x * 1
    y.as_subclass(Scan)[1:].mul_(x[1:])
    return y.add_(1), y.as_subclass(Scan)


AS_SUBCLASSES = [
    written_as_a_subclass,
    lambda x: (Scan(x), torch.Tensor._make_subclass(Scan, x), torch.Tensor(x)),
    lambda x: (torch.Tensor.as_subclass(x, Scan), torch.Tensor._make_subclass(Scan, data=x)),
    lambda x: (x.as_subclass(Scan), x.T[1:].as_subclass(Scan), x.as_subclass(torch.Tensor)),
    lambda x: (x * WHOLE.as_subclass(Scan), WHOLE.as_subclass(Scan) @ x.T),
    lambda x: (F.mse_loss(x, WHOLE.as_subclass(Scan)), *x.max(WHOLE.as_subclass(Scan)).sort()),
]


@pytest.mark.parametrize("use", AS_SUBCLASSES)
def test_it_mixes_with_tensor_subclasses(use):
    def with_classes(x):
        results = use(x)
        kinds = [isinstance(each, Scan) for each in results]
        return kinds, [each.as_subclass(torch.Tensor) for each in results]

    check(with_classes, [WHOLE.clone().requires_grad_()], [(0, SIZES)])


def test_a_parameter_made_of_it_is_plain_so_that_the_chief_can_save_it():
    for found in on_threads(3, lambda c: torch.nn.Parameter(data=split(WHOLE, c, SIZES))):
        assert type(found) is torch.nn.Parameter
        assert found.equal(WHOLE)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch gathers it")
def test_as_a_tensor_it_stays_split():
    assert not check(lambda x: x.as_subclass(torch.Tensor), [WHOLE], [(0, SIZES)])


def test_it_prints_as_a_plain_one():
    def texts(x):
        return f"{x!s} {x} {x.mean():.3f} {x.requires_grad_()!r} {x * 2!r}".split()

    assert on_threads(3, lambda c: texts(split(WHOLE, c, SIZES))) == [texts(WHOLE.clone())] * 3


VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x.movedim(0, -1),
    lambda x: x[None],
    lambda x: x.flatten(),
    lambda x: x.reshape(2, -1) if x.numel() % 2 == 0 else x,
    lambda x: x.flatten(-2) if x.ndim > 1 else x,
    lambda x: x[..., ::2],
    lambda x: x[..., -1] if x.ndim > 1 else x,
    lambda x: x[len(x) // 2 :],
    lambda x: x[: len(x) // 2 + 1],
    lambda x: x[..., : (x.shape[-1] + 1) // 2],
    lambda x: x.diagonal(0, 0, -1) if x.ndim > 1 else x,
    lambda x: x.contiguous(),
]


@settings(max_examples=60)
@given(
    sizes=st.lists(st.integers(0, 3), min_size=2, max_size=3).filter(any).map(tuple),
    axis=st.integers(0, 2),
    views=st.lists(st.sampled_from(VIEWS), min_size=1, max_size=4),
)
def test_a_write_through_any_chain_of_views_reaches_every_alias(sizes, axis, views):
    def fn(x):
        aliases = [x * 1]
        for view in views:
            aliases.append(view(aliases[-1]))
        aliases[-1].mul_(3)
        aliases[0].add_(1)
        return aliases

    shape = [2, 3]
    shape.insert(axis, sum(sizes))
    check(fn, [torch.randn(shape, dtype=torch.float64, requires_grad=True)], [(axis, sizes)], 1)


def test_one_given_a_whole_tensor_shares_its_writes_and_is_never_gathered():
    def replica(communicator):
        whole = WHOLE.clone()
        ours = split(WHOLE * 0, communicator, SIZES)
        ours.data = whole
        ours[:, 1:].zero_()
        assert ours.tolist() == whole.tolist()
        assert not communicator.gathered
        return whole

    torch.testing.assert_close(on_threads(3, replica), [F.pad(WHOLE[:, :1], (0, 3))] * 3)


def test_a_kernel_that_goes_by_strides_sees_those_that_its_gradient_does():
    def fn(x):
        return x[..., :3].slogdet()[1], torch.linalg.solve((x * 2)[..., 1:], x)

    check(fn, [torch.randn(5, 3, 4, dtype=torch.float64, requires_grad=True)], [(0, SIZES)], 1)


def test_an_operator_without_a_rule_is_named_as_the_reason_for_gathering():
    assert check(torch.trace, [WHOLE], [(0, SIZES)]) == {"aten.trace": WHOLE.nbytes}


@pytest.mark.parametrize(
    ("use", "phrase"),
    [
        (lambda x: x.resize_(3), "returns a new tensor"),
        (lambda x: x.share_memory_(), "Copy it first"),
        (lambda x: setattr(x, "data", torch.ones(2)), "Use the new tensor"),
    ],
)
def test_what_cannot_be_done_names_the_repair(use, phrase):
    with pytest.raises(ShoalError, match=phrase):
        on_threads(3, lambda c: use(split(WHOLE, c, SIZES)))


def test_a_change_to_what_the_backward_needs_is_noticed():
    def replica(communicator):
        y = split(WHOLE, communicator, SIZES).requires_grad_().exp()
        y[:, 0].zero_()
        y.sum().backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        on_threads(3, replica)


@pytest.mark.parametrize("read", [str, torch.sum, torch.argmax, lambda x: x[x > 0], pickle.dumps])
def test_a_read_by_the_chief_alone_names_the_repair(read):
    def replica(communicator):
        x = split(WHOLE, communicator, SIZES)
        with pytest.raises(MismatchError, match=r"strategy\.alone\(\)"):
            read(x) if communicator.rank == 0 else communicator.group.barrier()

    on_threads(3, replica)
