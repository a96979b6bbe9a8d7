"""A package index that a test serves, with variables that lead every tool to it alone."""

import base64
import functools
import hashlib
import http.server
import json
import os
import threading

from harness import tools, wheel
from harness.commands import run, torchld
from harness.wheel import Wheel

TAG = "cp311-cp311-manylinux_2_17_x86_64"


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def faults(report):
    return [(f["code"], f["severity"]) for f in report["findings"] if f["severity"] != "note"]


class _Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        self.server.index.fetched.extend([self.path.rpartition("/")[2]] * self.path.endswith("whl"))

    def send_head(self):
        index, folder = self.server.index, self.server.index.served / self.path.strip("/")
        login = index.login and f"Basic {base64.b64encode(index.login.encode()).decode()}"
        if index.is_down or (login and self.headers["Authorization"] != login):
            return self.send_error(503 if index.is_down else 401)
        if self.path.endswith("/") and not folder.is_dir():
            return self.send_error(index.status_for_unknown)
        if folder.is_dir():
            files = sorted(file for file in folder.iterdir() if file.suffix in (".whl", ".gz"))
            links = (f'<a href="{x.name}#sha256={sha256(x)}">{x.name}</a>' for x in files)
            (page := folder / f"{threading.get_ident()}.html").write_text("\n".join(links))
            page.replace(folder / "index.html")
        return super().send_head()


class Index:
    def __init__(self, folder, name="served"):
        self.folder, self.served, self.fetched = folder, folder / name, []
        self.login, self.is_down, self.status_for_unknown = None, False, 404
        handler = functools.partial(_Handler, directory=self.served)
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self._server.index = self
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        self.env = {name: "" for name in os.environ if name.startswith("PIP_")}
        self.env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": self.url, "PIP_RETRIES": 0}
        self.env |= {"XDG_CACHE_HOME": folder / "cache", "no_proxy": "127.0.0.1"}
        self.env |= {"XDG_CONFIG_HOME": folder / "config", "UV_NO_SYSTEM_CONFIG": 1}
        self.env |= {"UV_HTTP_RETRIES": 0, "PEX_ROOT": folder / "cache/pex"}
        self.env["PATH"] = f"{tools.development_python().parent}:{os.environ['PATH']}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()

    def add(self, name, version="1.0", needs=(), requires=(), tag=TAG, metadata=""):
        """It links `needs`, or else has the library `libNAME.so.MAJOR`."""
        built = Wheel(self.folder / f"{name}-{version}-{tag}", name, version, requires, tag)
        if needs:
            built.text(f"{name}/__init__.py", "from . import core")
            built.extension(f"{name}.core", ".abi3.so", needs=needs)
        elif tag != "py3-none-any":
            built.library(f"{name}/lib/lib{name}.so.{version[0]}")
        with (built.info / "METADATA").open("a") as file:
            file.write(metadata)
        return wheel.pack(built.root, self.served / name)

    def add_source(self, name, version):
        (self.served / name).mkdir(parents=True, exist_ok=True)
        (self.served / name / f"{name}-{version}.tar.gz").write_text("Not even an archive.")

    def tool(self, *command, **env):
        """Runs it in the test's folder."""
        return run(*command, env=self.env | env, cwd=self.folder)

    def torchld(self, *arguments, input=None, **env):
        return torchld(*arguments, env=self.env | env, cwd=self.folder, input=input)

    def report(self, *arguments, **options):
        done = self.torchld("check", "--format=json", *arguments, **options)
        assert done.returncode in (0, 1), done.stderr
        return json.loads(done.stdout)

    def write(self, text, name="requirements.txt"):
        (self.folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return name

    def run(self, text, *arguments, name="requirements.txt", **env):
        return self.torchld("check", self.write(text, name), "--format=json", *arguments, **env)

    def check(self, text, *arguments, name="requirements.txt", **env):
        return self.report(self.write(text, name), *arguments, **env)

    def error(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert (done.returncode, done.stdout) == (2, "") and "Traceback" not in done.stderr
        return done.stderr.splitlines()[-1]

    def obstacle(self, *arguments, **options):
        report = self.check(*arguments, **options)
        assert faults(report) == [("cannot-install", "error")]
        return report["findings"][0]["message"]
