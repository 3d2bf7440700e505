"""torch.compile with our backend, against eager PyTorch."""

import configparser
import pkgutil

import numpy as np
import pytest

from support import ROOT
from tunefarm.kernels.spec import COMPILER_PRELOAD, WORKER_ENVIRONMENT
from tunefarm.models import tuning
from tunefarm.models.loaded import Model
from tunefarm.pool import ForkServer

torch = pytest.importorskip("torch")
from tunefarm.torch_backend import weights  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def warm_compiler(nothing_left_behind):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with ForkServer.shared(COMPILER_PRELOAD, WORKER_ENVIRONMENT), torch.no_grad():
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def counts(monkeypatch, tmp_path):
    """How often a library was built, and called."""
    found = {"built": 0, "called": 0}

    def counted(name, function):
        def call(*arguments, **keywords):
            result = function(*arguments, **keywords)
            found[name] += 1
            return result

        return call

    monkeypatch.setenv("TUNEFARM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "tune_model", counted("built", tuning.tune_model))
    monkeypatch.setattr(Model, "__call__", counted("called", Model.__call__))
    return found


def compiled(function, **options):
    (settings := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    name, _, place = settings["options.entry_points"]["torch_dynamo_backends"].partition("=")
    assert name.strip() == "tunefarm"
    torch.compiler.reset()
    return torch.compile(function, backend=pkgutil.resolve_name(place.strip()), **options)


def test_it_follows_shapes_strides_and_weights_and_is_cached(counts):
    layer = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16))
    fast = compiled(layer, dynamic=True)
    for x in (torch.randn(5, 8), torch.randn(11, 8), torch.randn(8, 3).T):
        torch.testing.assert_close(fast(x), layer(x))
    assert counts["called"] == 3
    assert (built := counts["built"]) < 3
    torch.testing.assert_close(compiled(layer, dynamic=True)(x), layer(x))
    assert counts == {"built": built, "called": 4}
    layer[0].weight.data[3, 2] += 1
    torch.testing.assert_close(fast(x), layer(x))
    with torch.enable_grad():
        fast(x).square().sum().backward()
    assert layer[0].weight.grad is not None
    assert counts["called"] == 5


def test_what_we_refuse_stays_with_pytorch_and_memory_is_shared_alike(counts):
    def function(x, total):
        y = (torch.linalg.matrix_exp(x) * 2).T + 1
        total += y
        return y, y[1:], x[0]

    x, totals = torch.randn(4, 4), torch.ones(2, 4, 4)
    got, expected = compiled(function)(x, totals[0]), function(x, totals[1])
    torch.testing.assert_close(got, expected, check_stride=True)
    torch.testing.assert_close(totals[0], totals[1])
    assert (got[1].data_ptr(), got[2].data_ptr()) == (got[0][1].data_ptr(), x.data_ptr())
    assert counts == {"built": 1, "called": 1}


@pytest.mark.parametrize("kind", ["own", "numpy", "file", "dlpack", "detached dlpack"])
def test_any_write_changes_a_weights_digest(kind, tmp_path):
    torch.save(weight := torch.zeros(100_000), tmp_path / "weight.pt")
    array = None
    if kind == "file":
        weight = torch.load(tmp_path / "weight.pt", mmap=True)
    elif kind == "numpy":
        weight = torch.from_numpy(array := np.zeros(100_000, "float32"))
    elif kind != "own":
        array = np.from_dlpack(weight if kind == "dlpack" else weight.detach())
    digests = [weights.digest_of(weight), weights.digest_of(weight)]
    assert weights._known[weight.untyped_storage()][0](weight)  # It need not be hashed again.
    assert torch._C._is_cow_tensor(weight) == (kind == "own")
    for place in (70_000, 5):
        (weight.data if array is None else array)[place] = 1
        digests.append(weights.digest_of(weight))
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3
    del array
    assert weights.digest_of(weight) == digests[-1]
    assert torch._C._is_cow_tensor(weight) == (kind not in ("numpy", "file"))
