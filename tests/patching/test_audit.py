"""What the audit of a norm's code accepts and refuses, and that every later change counts."""

import copy
import subprocess
import sys
import threading
import types

import foreign
import pytest
import torch
import torch.nn.functional as F
from foreign import LlamaNorm
from torch import nn
from torch.testing import assert_close
from twins import assert_same, define, kernel_calls, randomised, twins

import normops


def norm_with(forward, base=LlamaNorm, **members):
    return randomised(type("CustomNorm", (base,), {"forward": forward, **members})(8))


def rows(*batch):
    return torch.randn(*batch or (3, 5), 8) + 0.5


def counts(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return m.weight * m.unit(x)


def without_grad(m, x):
    with torch.no_grad():
        rstd = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return m.weight * x * rstd


def rescues(m, x):
    try:
        return m.weight * m.unit(x).view(x.shape)
    except RuntimeError:
        return x


HISTORY = []
IMPOSTORS = {
    "eps outside the root": lambda m, x: m.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + m.epsilon),
    "unbiased variance": lambda m, x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-6).sqrt(),
    "detached statistics": lambda m, x: m.weight * x / (x.detach().square().mean(-1, keepdim=True) + 1e-6).sqrt(),
    "no gradient through the statistics": without_grad,
    "dropout": lambda m, x: F.dropout(m.weight * m.unit(x), 0.1, m.training),
    "clipping": lambda m, x: m.weight * m.unit(x.clamp(-5e8, 5e8)),
    "a tiny extra term": lambda m, x: m.weight * m.unit(x) + 1e-12 * x,
    "a gain close to one": lambda m, x: m.weight * m.unit(x) * 1.000001,
    "rounding by cancellation": lambda m, x: m.weight * m.unit(x + 2.0**20 - 2.0**20),
    "rounding by a cast": lambda m, x: m.weight * m.unit(x.half().float()),
    "a sum in float64": lambda m, x: m.weight * m.unit(x.double()).float(),
    "an absolute value": lambda m, x: m.weight * m.unit(x.square().sqrt()),
    "statistics over pairs of rows": lambda m, x: m.weight * m.unit(x.reshape(-1, 16)).reshape(x.shape),
    "a branch on the batch size": lambda m, x: m.weight * m.unit(x) if x.size(0) < 1000 else x,
    "a branch on a value": lambda m, x: m.weight * m.unit(x) if x.abs().max() < 1e9 else x,
    "a branch on the grad mode": lambda m, x: m.weight * m.unit(x) if torch.is_grad_enabled() else x,
    "a slice": lambda m, x: m.weight * m.unit(x[:1000]),
    "a squeeze": lambda m, x: m.weight * m.unit(x).squeeze(0),
    "a tuple": lambda m, x: (m.weight * m.unit(x), x),
    "in place": lambda m, x: x.mul_((x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()),
    "in place through a view": lambda m, x: m.unit(x.view(x.shape).add_(0)),
    "a gate with no activation": lambda m, x, gate: m.weight * m.unit(x) * gate,
    "a counter": counts,
    "a log": lambda m, x: HISTORY.append(x) or m.weight * m.unit(x),
    "a print": lambda m, x: print(x) or m.weight * m.unit(x),
    "a handler": rescues,
    "a collective": lambda m, x: m.weight * m.unit(x) * (2 if torch.distributed.is_initialized() else 1),
    "a clamp of the length": lambda m, x: m.weight * F.normalize(x, dim=-1) * 8**0.5,
}


@pytest.mark.parametrize("name", IMPOSTORS)
def test_what_is_not_shown_to_be_a_norm_is_left_alone(name, capsys):
    module = norm_with(IMPOSTORS[name])
    (entry,) = normops.patch(module).entries
    assert not entry.changed
    assert entry.detail.startswith("it")
    assert "forward" not in vars(module)
    assert (HISTORY, capsys.readouterr().out, hasattr(module, "calls")) == ([], "", False)


def frozen(m, x):
    return F.batch_norm(x, m.running_mean, m.running_var, m.weight, m.bias, False, 0.0, m.eps)


stock_forward = nn.BatchNorm1d.forward
BATCH_IMPOSTORS = {
    "ghost batches": lambda m, x: torch.cat([stock_forward(m, part) for part in x.split(128)]),
    "ghost batches by a view": lambda m, x: stock_forward(m, x.view(128, -1)).view(x.shape),
    "frozen for one sample": lambda m, x: frozen(m, x) if x.size(0) == 1 else stock_forward(m, x),
    "frozen after ten steps": lambda m, x: frozen(m, x) if m.num_batches_tracked >= 10 else stock_forward(m, x),
    "frozen with its weight": lambda m, x: stock_forward(m, x) if m.weight.requires_grad else frozen(m, x),
    "two updates": lambda m, x: (stock_forward(m, x), stock_forward(m, x))[1],
    "an update that is not used": lambda m, x: (stock_forward(m, x), x)[1],
    "a weight that is offset": lambda m, x: F.batch_norm(x, None, None, m.weight + 1, m.bias, True),
}


@pytest.mark.parametrize("name", BATCH_IMPOSTORS)
def test_what_is_not_shown_to_be_a_batch_norm_is_left_alone(name):
    assert not normops.patch(norm_with(BATCH_IMPOSTORS[name], nn.BatchNorm1d)).changed


@pytest.mark.parametrize("condition", ["x.shape[1] == 8", "m.weight.shape[0] == 8", "m.weight.dtype == torch.float32"])
def test_a_batch_norm_that_branches_on_its_tensors_is_checked_at_each_call(condition):
    source = f"def forward(m, x):\n    return F.batch_norm(x, None, None, m.weight, None, True) if {condition} else x"
    original, patched = twins(norm_with(define(source)["forward"], nn.BatchNorm1d), normops.patch)
    assert kernel_calls(patched, rows(5)) == 1
    for norm in original, patched:
        norm.weight.data = torch.ones(4, dtype=torch.bfloat16)
    assert_same(original, patched, torch.randn(5, 4))


def in_place_on_its_own_values(m, x):
    y = x * x.square().mean(-1, keepdim=True).add(m.epsilon).rsqrt_()
    y *= m.weight
    return y


SPELLINGS = {
    "a sum": lambda m, x: m.weight * x / ((x * x).sum(-1, keepdim=True) / x.shape[-1] + m.epsilon).sqrt(),
    "two moments": lambda m, x: (x - x.mean(-1, True)) / (x.square().mean(-1, True) - x.mean(-1, True) ** 2 + 1).sqrt(),
    "flat rows": lambda m, x: (m.weight * m.unit(x.reshape(-1, x.size(-1)))).view_as(x),
    "the weight first": lambda m, x: m.unit(x * (1 + m.weight)),
    "in place on its own values": in_place_on_its_own_values,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_ways_to_write_a_norm(name):
    stock, ours = twins(norm_with(SPELLINGS[name]), normops.patch)
    assert_same(stock, ours, rows())
    assert kernel_calls(ours, rows()) == 1


def test_an_eps_that_depends_on_the_dtype():
    def forward(m, x):
        eps = 1e-5 if x.dtype == torch.float32 else 1e-3
        return m.weight * x * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()

    stock, ours = twins(norm_with(forward), normops.patch)
    for x in rows() / 50, rows().half() / 50:
        assert_close(ours(x), stock(x), atol=2e-3, rtol=2e-3)
        assert kernel_calls(ours, x) == 1


SOURCE = """
EPS = 1e-6
settings = settings

def root(x):
    return torch.rsqrt(x + EPS)

class Norm(nn.Module):
    one = 0.0

    def __init__(self):
        super().__init__()
        self.weight, self.dim = nn.Parameter(torch.ones(8)), -1

    def centred(self, x):
        return x - x.mean(self.dim, keepdim=True)

    def forward(self, x):
        x = self.centred(x)
        return x * root(x.square().mean(self.dim, keepdim=True) * settings.factor) * (self.one + self.weight)
"""
CHANGES = {
    "an attribute": lambda norm, names: setattr(norm, "dim", 1),
    "an attribute over the class's": lambda norm, names: setattr(norm, "one", 1.0),
    "the class's attribute": lambda norm, names: setattr(names["Norm"], "one", 1.0),
    "the class, by way of the module": lambda norm, names: setattr(type(norm), "one", 1.0),
    "a property": lambda norm, names: setattr(names["Norm"], "weight", property(lambda self: torch.ones(8))),
    "a method": lambda norm, names: setattr(names["Norm"], "centred", lambda self, x: x.clamp(max=1)),
    "a method of the module": lambda norm, names: setattr(norm, "centred", torch.tanh),
    "a method's code": lambda norm, names: setattr(names["Norm"].centred, "__code__", (lambda self, x: x).__code__),
    "the forward": lambda norm, names: setattr(names["Norm"], "forward", lambda self, x: x.sin()),
    "a global": lambda norm, names: names.update(EPS=0.5),
    "a global function": lambda norm, names: names.update(root=torch.sqrt),
    "a setting in another module": lambda norm, names: setattr(names["settings"], "factor", 2),
    "the weight's shape": lambda norm, names: setattr(norm.weight, "data", torch.rand(8, 1)),
}


@pytest.mark.parametrize(
    ("name", "compiled"),
    [(name, False) for name in CHANGES]
    + [(name, True) for name in ("an attribute", "the class's attribute", "a method", "a global", "a global function")],
)
def test_a_later_change_counts(name, compiled):
    settings = types.ModuleType("settings")
    settings.factor = 1
    names = define(SOURCE, settings=settings)
    stock, ours = twins(randomised(names["Norm"]()), normops.patch)
    before = ours(x := rows(3, 8))
    assert kernel_calls(ours, x) == 1
    if compiled:
        torch.compiler.reset()
        ours.compile(backend="eager", fullgraph=True)
        assert_close(ours(x), before)
    for norm in stock, ours:
        torch.manual_seed(0)
        CHANGES[name](norm, names)
    assert_close(ours(x), stock(x))
    assert not torch.allclose(ours(x), before)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_later_change_to_a_closure_counts(compiled):
    eps = 1e-6

    def forward(self, x):
        x = x - x.mean(-1, keepdim=True)
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * self.weight

    stock, ours = twins(norm_with(forward), normops.patch)
    x = rows()
    assert kernel_calls(ours, x) == 1
    if compiled:
        torch.compiler.reset()
        ours.compile(backend="eager", fullgraph=True)
    assert_close(before := ours(x), stock(x))
    eps = 50.0
    assert_close(ours(x), stock(x))
    assert not torch.allclose(ours(x), before)


@pytest.mark.parametrize("kind", [nn.LayerNorm, foreign.NemotronNorm])
def test_a_replaced_function_of_torch_counts(kind, monkeypatch):
    normops.patch(ours := kind(8))
    ours(x := rows())
    monkeypatch.setattr(F, "layer_norm", lambda x, *others: x.sin())
    assert torch.equal(ours(x), x.sin())


def test_a_forward_that_wraps_the_old_one():
    names = define(SOURCE, settings=type("Settings", (), {"factor": 1}))
    stock, ours = twins(names["Norm"](), normops.patch)
    before, old = stock(x := rows()), type(ours).forward
    type(ours).forward = lambda self, x: old(self, x) + 1
    assert_close([ours(x), stock(x)], [before + 1] * 2)


def test_source_that_is_missing_or_stale_is_not_trusted(tmp_path):
    source = (
        "from foreign import LlamaNorm\nclass Norm(LlamaNorm):\n    def forward(self, x):\n        return self.unit(x)"
    )
    for filename, reason in ("<string>", "is not in a file"), (tmp_path / "norm.py", "is not the code that is loaded"):
        (tmp_path / "norm.py").write_text(source)
        exec(compile(source + " * 2", str(filename), "exec"), names := {})
        assert reason in normops.patch(names["Norm"](8)).skipped[0].detail


def test_code_that_inspects_the_class_of_a_norm():
    class Recursive(nn.LayerNorm):
        def forward(self, x):
            return super(type(self), self).forward(x)

    class Picky(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(8)

        def forward(self, x):
            return self.norm(x) if type(self.norm) is nn.LayerNorm else x

    for model in Recursive(8), Picky():
        stock, ours = twins(model, normops.fuse)
        assert_same(stock, ours, rows())
    assert kernel_calls(ours, rows()) == 1


def test_threads_share_a_module_while_it_is_audited():
    ours = copy.deepcopy(stock := norm_with(lambda m, x: m.weight * m.unit(x.float())))
    normops.patch(ours)
    inputs = [rows(*[2] * rank).to(dtype) for rank in (1, 2, 3) for dtype in (torch.float32, torch.bfloat16)]
    results = {}
    threads = [threading.Thread(target=lambda x=x: results.update({x: [ours(x) for _ in range(20)]})) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for x in inputs:
        assert_close(results[x], [stock(x)] * 20)


def test_patching_does_not_import_the_compiler():
    program = """import sys, foreign, normops
from torch import nn
assert normops.fuse(nn.Sequential(foreign.LlamaNorm(8), foreign.FrozenNorm(8), nn.ReLU())).fuse_report.changed
assert "torch._dynamo" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], cwd=foreign.__file__.removesuffix("foreign.py"), check=True)
