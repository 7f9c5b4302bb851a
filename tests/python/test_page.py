"""The page that `inspect` draws, and a model's names wherever they are shown."""

import html.parser
import itertools
import json
import os
import shutil
import subprocess

import pytest
import torch
from torch import nn

import cupola
from binaries import BUILD, execute, export
from cupola._job import Job
from small_models import mlp

COMMAND = BUILD / "bin" / "cupola"
# Would end a script, a comment and a string; run code; and steer a terminal. A module's name cannot hold a dot.
NAME = '</script><!--<img src=x onerror=alert(1)>*/"\\\n#error marker \x1b[2J\x9b\u202e{}%s模'


class Named(nn.Module):
    """Has that name on a module and on an output. With `partly`, PyTorch must run an inverse in its middle."""

    def __init__(self, partly=False):
        super().__init__()
        self.add_module(NAME, nn.Linear(4, 4))
        self.last, self.partly = nn.Linear(4, 4), partly
        self.eval()

    def forward(self, x):
        y = self._modules[NAME](x).tanh()
        return {NAME: self.last(torch.linalg.inv(y) if self.partly else y)}


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.tags and self.tags[-1][0] not in ("script", "style"):
            self.texts.append(data)
        elif self.tags and self.tags[-1][1].get("id") == "report" and data.strip():
            self.report = json.loads(data)

    def count(self, tag):
        return sum(name == tag for name, _ in self.tags)


def in_a_browser(path):
    """The document once its script has run."""
    # Chromium calls home and probes the network by itself, so it gets none.
    offline = ["unshare", "--net", "--map-root-user"]
    if shutil.which("chromium") is None or subprocess.run([*offline, "true"], check=False).returncode != 0:
        pytest.skip("needs chromium, and the right to make a network namespace")
    quiet = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ^NOTFOUND"]
    options = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={path.parent / 'browser'}", *quiet]
    return Page(execute(*offline, "chromium", *options, "--dump-dom", path.as_uri(), timeout=300).stdout)


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    path = tmp_path_factory.mktemp("named") / "named.cupola"
    cupola.save(cupola.compile(Named(), inputs=[torch.eye(4)]), path)
    return path


def test_buffers_that_are_alive_together_lie_apart(device):
    class Skips(nn.ModuleList):
        def forward(self, x):
            y = self[0](x)
            return self[3](self[2](self[1](y))) + y

    model = Skips(nn.Linear(64, 64, bias=False) for _ in range(4)).eval().to(device)
    report = cupola.compile(model, inputs=[torch.randn(32, 64, device=device)]).inspect()
    last, buffers = report["groups"][-1], report["buffers"]
    kept = report["groups"][0]["writes"][0]
    assert kept in last["reads"] and "output" in [buffers[index]["kind"] for index in last["writes"]]
    offsets = sorted(buffer["offset"] for buffer in buffers if buffer["kind"] == "temporary")
    assert len(offsets) == 3 and all(b - a >= 4 * 32 * 64 for a, b in itertools.pairwise(offsets))
    assert offsets[-1] + 4 * 32 * 64 <= report["memory"]["arena_bytes"]


def test_the_page_holds_the_report_and_needs_no_other_file(named, tmp_path):
    execute(COMMAND, "inspect", named, "--backend", "cpu", "--html", cwd=tmp_path)
    page = Page((tmp_path / "named.html").read_text())
    assert page.report["groups"][0]["modules"][0] == page.report["outputs"][0]["name"] == NAME
    assert page.count("script") == 2 and not any({"src", "href"} & set(attributes) for _, attributes in page.tags)
    assert "both the input and the output" in execute(COMMAND, "inspect", named, "--html", named, status=1).stderr


def test_a_browser_draws_what_fell_back_with_names_as_text(tmp_path):
    program = export(tmp_path / "partly.pt2", Named(partly=True), torch.eye(4))
    execute(COMMAND, "inspect", program, "--backend", "cpu", "--mbs", "1", "--html", tmp_path / "page.html")
    page = in_a_browser(tmp_path / "page.html")
    assert {"PyTorch: aten.linalg_inv.default", "1 operator left to PyTorch", NAME} <= set(page.texts)
    assert (page.count("img"), page.count("script")) == (0, 2) and page.count("circle") >= 3
    assert page.count("button") == len(page.report["engines"]) == 2


def test_python_draws_a_page_too(tmp_path):
    report = cupola.compile(mlp("cpu"), inputs=[torch.randn(4, 16)]).inspect(html=tmp_path / "page.html")
    assert Page((tmp_path / "page.html").read_text()).report == report


@pytest.mark.parametrize("command", ["inspect", "profile"])
def test_names_cannot_steer_a_terminal(command, named):
    text = execute(COMMAND, command, named, "--backend", "cpu", env=os.environ | {"CUPOLA_LOG": "graph"})
    data = execute(COMMAND, command, named, "--backend", "cpu", "--json").stdout
    assert all(letter.isprintable() or letter == "\n" for letter in text.stdout + text.stderr + data)
    assert r"\x0a#error marker \x1b[2J\xc2\x9b\xe2\x80\xae{}%s模" in text.stdout and "#error marker" in text.stderr
    assert json.loads(data)["groups"][0]["modules"][0] == NAME


def test_no_name_reaches_the_source_of_a_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPOLA_DUMP_KERNELS", str(tmp_path))
    sizes = cupola.Input(min_shape=(2, 4), opt_shape=(3, 4), max_shape=(77, 4), shared_dims={0: "marker"})
    assert Job.of(Named(), ((sizes,), {}), {}).native().compile_cuda_kernels("sm_86") > 0
    sources = [path.read_text() for path in tmp_path.glob("*.cu")]
    assert sources and not any("marker" in source or "shape[" in source for source in sources)
