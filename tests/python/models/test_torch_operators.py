"""PyTorch modules, imported and compared with PyTorch."""

import dataclasses

import numpy as np
import pytest

from importing_kit import assert_agree, read, runnable
from tunefarm import InputError
from tunefarm.models.importing import imported
from tunefarm.models.sources import source_of

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def assert_right(folder, module, *inputs, compile=False, share=2e-5):
    model = read(module, folder, inputs)
    (arrays,) = model.examples
    assert_agree(runnable(model, folder, compile=compile)(*arrays), model.reference.run(*arrays), share)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def updated(x, at, mask):
    y = x.clone()
    y[:, at] = 2.0
    y[0, 1:, ::2] += x[1, 1:, ::2]
    y[at[:1], :, at[:1]] = x[0, :, 0]
    y[mask] = -1.0
    y[..., -1] = x[..., 0]
    return y


def indexing(x, at, mask):
    rows = at.remainder(3)
    every = rows.expand(2, 4, 2)
    return (
        *(
            x[at],
            x[:, at],
            x[at, :, at],
            x[:, at, at[:, None]],
            x[torch.arange(2), at - 1],
            x[-1, None, 1::2],
        ),
        *(x.index_select(2, rows), x.gather(2, every), x.scatter(2, every, 1.5), x.scatter_add(2, every, x)),
        *(x.scatter_reduce(2, every, x, how, include_self=False) for how in ("amax", "mean", "prod")),
        *(
            updated(x, at, mask),
            x.masked_fill(mask, 3),
            x.masked_scatter(mask, x * 2),
            x.index_add(2, rows, x[..., :2]),
        ),
        *(
            torch.cat([torch.tensor([]), x], -2),
            x.roll(1, 2),
            x.flip(0, 2),
            x.repeat(2, 1, 1, 2),
            x.diagonal(1, 1, 2),
        ),
        *(
            x.tril(),
            x[:, at[0] - 1],
            F.embedding_bag(every.flatten(), x[0], rows * torch.arange(2) + torch.arange(2), mode="mean"),
            x.unfold(2, 2, 1),
            F.one_hot(rows, 3),
            x.repeat_interleave(2, 1),
            *x.chunk(2, 2),
            x.mT.flatten(1),
        ),
    )


def arithmetic(x, n):
    return (
        *(
            x // 0.3,
            x % -0.7,
            n // -2,
            n % 3,
            n.div(2, rounding_mode="trunc"),
            n / 2,
            n * 0.5,
            n**2,
            2**x,
            n << 1,
        ),
        *(
            torch.atan2(x, x.T),
            x.expm1(),
            x.round(decimals=1),
            x.sign(),
            x.clamp(min=n),
            x.abs().log2(),
            x != n,
        ),
        *(
            torch.logical_xor(x > 0, n),
            (x > 0).sum(1),
            (x > 1).any(0),
            (x > -1).all(),
            x.double() + x,
            (x * 9).byte(),
        ),
        *(
            x.var(1),
            x.std(),
            *x.max(0),
            x.argmin(),
            *x.sort(descending=True),
            *x.topk(2, 0),
            x.cumsum(1),
            x.prod(0),
        ),
        *(
            x.logsumexp(1),
            x.norm(dim=0),
            F.normalize(x),
            x.log_softmax(0),
            torch.cdist(x, x * 2),
            x.nan_to_num(),
        ),
        *(
            f(x)
            for f in (F.silu, F.mish, F.elu, F.selu, F.hardswish, F.softplus, F.logsigmoid, F.relu6, F.glu)
        ),
        *(
            torch.einsum("ij,kj->ik", x, x),
            torch.linspace(0, 1, 4) * x,
            torch.eye(4) + x,
            x.half().sum(),
            x.view(torch.int32),
        ),
    )


def images(x, conv, transposed, norm, groups, instance):
    y = norm(conv(x))
    return (
        F.interpolate(y, (4, 3), mode="bicubic", antialias=True),
        *(y, transposed(y), groups(y), instance(y), F.pixel_shuffle(y, 2), F.prelu(y, conv.bias)),
        *F.max_pool2d(y, 3, 2, 1, ceil_mode=True, return_indices=True),
        *(F.avg_pool2d(y, 3, 2, 1, True, False), F.adaptive_avg_pool2d(y, (3, 1)), F.max_pool1d(y[0], 2)),
        *(
            F.interpolate(y, scale_factor=1.5, mode=n)
            for n in ("nearest", "nearest-exact", "bilinear", "bicubic")
        ),
        *(
            F.interpolate(y, (3, 9), mode="bilinear", align_corners=True),
            F.grid_sample(y, y[..., :2], align_corners=False),
        ),
        *(F.pad(y, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")),
    )


def sequences(x, mask, encoder, lstm, gru):
    heads = x.view(2, 4, 3, 2)
    return (
        *(encoder(x), lstm(x)[0], gru(x)[1], F.rms_norm(x, [8])),
        F.scaled_dot_product_attention(heads, heads, heads, mask),
        F.scaled_dot_product_attention(heads, heads[:, :2], heads[:, 2:], is_causal=True, enable_gqa=True),
    )


def test_indexing(tmp_path):
    x = torch.randn(2, 4, 3)
    assert_right(tmp_path, Function(indexing), x, torch.tensor([-1, 0]), x > 0)


def test_arithmetic(tmp_path):
    assert_right(tmp_path, Function(arithmetic), torch.randn(4, 4), torch.tensor([-5, 0, 3, 8]))


def test_layers_for_images(tmp_path):
    layers = nn.Conv2d(2, 4, 3, padding="same"), nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.BatchNorm2d(4)
    module = Function(images, *layers, nn.GroupNorm(2, 4), nn.InstanceNorm2d(4))
    assert_right(tmp_path, module, torch.randn(1, 2, 6, 7))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_layers_for_sequences(tmp_path):
    layers = (
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        nn.LSTM(8, 3, bidirectional=True),
        nn.GRU(8, 3),
    )
    mask = torch.tensor([[True, False, True], [False, False, False], [True, True, True]])
    assert_right(tmp_path, Function(sequences, *layers), torch.randn(2, 3, 8), mask)


def test_only_some_operators_take_a_negative_index(tmp_path):
    module = Function(lambda x, at, ids: (x[at], F.embedding(ids, x)))
    x, at = torch.arange(4.0).view(4, 1), torch.tensor([1])
    run = runnable(read(module, tmp_path, (x, at, at.clone())), tmp_path)
    assert run(x.numpy(), np.int64([-1]), np.int64([0]))[0].item() == 3
    with pytest.raises(InputError, match=r"aten.embedding.*outside 0 to 3"):
        run(x.numpy(), np.int64([0]), np.int64([-1]))
    with pytest.raises(InputError, match=r"aten.index.*outside -4 to 3"):
        run(x.numpy(), np.int64([4]), np.int64([0]))


def test_state_is_refused_by_name(tmp_path):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            return self.total.add_(x) * 2

    with pytest.raises(InputError, match=r"keeps state between calls.*total"):
        read(Counting(), tmp_path, (torch.ones(3),))
    with pytest.raises(InputError, match="keeps state in its inputs"):
        read(Function(lambda x: x.add_(1) * 2), tmp_path, (torch.ones(3),))


def test_one_message_names_every_operator_that_is_refused(tmp_path):
    module = Function(lambda x: (torch.rand_like(x).nonzero(), torch.linalg.det(x)))
    with pytest.raises(InputError, match=r"(?s)rand.*random.*nonzero.*depends on data.*det.*no converter"):
        read(module, tmp_path, (torch.ones(3, 3),))


def test_a_module_is_imported_for_a_range_of_sizes(tmp_path):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.places, self.layer = nn.Embedding(40, 8), nn.Linear(8, 8)

        def forward(self, x, mask):
            heads = self.layer(x + self.places(torch.arange(x.shape[1]))).view(1, -1, 2, 4).transpose(1, 2)
            return (
                F.scaled_dot_product_attention(heads, heads, heads, mask[:, None, None])[:, :, -1]
                / x.shape[1]
            )

    examples = torch.randn(1, 5, 8), torch.ones(1, 5, dtype=torch.bool)
    model = read(Attending(), tmp_path, examples, x_1=range(1, 33))
    run = runnable(model, tmp_path, compile=True)
    for length in (1, 7, 32):
        arrays = torch.randn(1, length, 8).numpy(), np.arange(length)[None] < 5
        assert_agree(run(*arrays), model.reference.run(*arrays))
    with pytest.raises(InputError, match="x_0 is fixed at 1"):
        read(Attending(), tmp_path, examples, x_0=range(1, 9))


def test_results_of_a_class_that_only_the_caller_knows(tmp_path):
    @dataclasses.dataclass
    class Pair:
        first: torch.Tensor
        second: torch.Tensor

    torch.export.register_dataclass(Pair, serialized_type_name="tests.Pair")
    source = source_of(Function(lambda x: Pair(-x, x + 1)), (torch.ones(2),), {}, tmp_path)
    torch.utils._pytree._deregister_pytree_node(Pair)
    assert np.array_equal(imported(source).reference.run(np.float32([1, 2])), [[-1, -2], [2, 3]])
