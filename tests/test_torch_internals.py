"""Private parts of PyTorch stay in one module, and a missing one is explained."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from mha_lab import measure
from mha_lab._torch import internals
from mha_lab._torch.internals import UnsupportedTorchError
from mha_lab.practice import check
from mha_lab.widgets import ShapeFlow
from tests.practice.wrong import build

ROOT = Path(__file__).parents[1]
INTERNALS = ROOT / "mha_lab/_torch/internals.py"
SOURCES = [*ROOT.glob("mha_lab/**/*.py"), *ROOT.glob("book/mha_book/**/*.py")]

# ---- One place

PRIVATE_PATH = r"\btorch(\\?\.\w+)*\\?\._[a-zA-Z]"  # in code, a string or a pattern
UNDOCUMENTED = r"kineto_results|_dynamo|__torch_dispatch__"
PRIVATE_MEMBERS = {
    name
    for name in [*dir(torch.Tensor), *dir(nn.Module())]
    if re.match("_[a-zA-Z]", name)
}


def private_uses(text):
    found = [use[0] for use in re.finditer(f"{PRIVATE_PATH}|{UNDOCUMENTED}", text)]
    nodes, from_torch = list(ast.walk(ast.parse(text))), set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if (getattr(node, "module", None) or alias.name).startswith("torch"):
                    from_torch.add(alias.asname or alias.name)
                    found += re.findall(r"^_[a-zA-Z]\w*", alias.name)
    own = {f"self.{node.name}" for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        match node:
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr" | "hasattr"),
                    args=[owner, ast.Constant(value=str(name)), *_],
                )
            ) if re.match("_[a-zA-Z]", name) and ast.unparse(node) not in own:
                root = ast.unparse(owner).partition(".")[0]
                if name in PRIVATE_MEMBERS or root in from_torch:
                    found.append(name)
    return found


def test_no_other_module_uses_a_private_part_of_pytorch():
    uses = {path: private_uses(path.read_text("utf-8")) for path in SOURCES}
    assert {path for path, found in uses.items() if found} == {INTERNALS}


@pytest.mark.parametrize(
    "text",
    [
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "from torch.nn.functional import _canonical_mask",
        "import torch.nn.functional as F; F._in_projection",
        "'torch._dynamo' in sys.modules",
        r"re.compile(r'torch\._functorch')",
        "x._base",
        "getattr(x, '_version')",
        "self._forward_hooks",
        "recording.profiler.kineto_results",
    ],
)
def test_the_scan_finds_each_spelling(text):
    assert private_uses(text)


def test_the_scan_allows_public_names_and_our_own():
    assert not private_uses("class A(nn.Module): _version = 1")
    assert not private_uses("def _values(self): self._values, torch.__version__")


def test_nothing_reads_another_functions_local_variables():
    ways = r"f_locals|getargvalues|get\w+locals|capture_locals|get_refer(ents|rers)"
    assert not [path for path in SOURCES if re.search(ways, path.read_text("utf-8"))]


# ---- When a piece is missing


def names_the_piece_the_version_and_the_fix(piece):
    fix = f'pip install "torch=={internals.TESTED_VERSION}.*"'
    words = map(re.escape, [piece, torch.__version__, fix])
    return pytest.raises(UnsupportedTorchError, match=".*".join(words))


def test_the_advised_version_is_the_one_that_the_tests_run_on():
    pins = (ROOT / "requirements.txt").read_text("utf-8")
    assert f"torch=={internals.TESTED_VERSION}." in pins


@pytest.mark.parametrize("missing", ["module", "class"])
def test_without_the_dispatch_mode_only_the_flash_exercise_stops(monkeypatch, missing):
    module = "torch.utils._python_dispatch"
    if missing == "module":
        monkeypatch.setitem(sys.modules, module, None)
    else:
        monkeypatch.delattr(sys.modules[module], "TorchDispatchMode")
    assert check("softmax", build("softmax"))
    with names_the_piece_the_version_and_the_fix("TorchDispatchMode"):
        check("flash", build("flash"))


@pytest.mark.slow
def test_the_package_imports_without_the_dispatch_mode():
    program = (
        "import sys, torch; sys.modules['torch.utils._python_dispatch'] = None;"
        "import mha_lab.measure, mha_lab.practice, mha_lab.widgets.shape_flow"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


def test_without_the_profilers_raw_events(monkeypatch):
    class Profile(torch.profiler.profile):
        def __exit__(self, *error):
            super().__exit__(*error)
            del self.profiler.kineto_results

    monkeypatch.setattr(measure, "profile", Profile)
    with names_the_piece_the_version_and_the_fix("kineto_results"):
        measure.peak_bytes(lambda: torch.ones(3))


def test_pytorchs_layer_traces_the_same_without_the_public_way_in(monkeypatch):
    layer, x = nn.MultiheadAttention(8, 2), torch.randn(3, 2, 8)
    steps = ShapeFlow(layer, x, x, x).steps
    assert "_in_projection_packed" in {step["where"] for step in steps}
    monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)
    assert ShapeFlow(layer, x, x, x).steps == steps


def test_with_no_way_into_pytorchs_layer(monkeypatch):
    def multi_head_attention_forward(x):  # it hands itself over without asking
        this = multi_head_attention_forward
        return torch.overrides.handle_torch_function(this, (x,), x)

    monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)
    with names_the_piece_the_version_and_the_fix("has_torch_function"):
        ShapeFlow(lambda x: multi_head_attention_forward(x + 1), torch.ones(2))
