"""Small wheels, and a package index on this host that serves them."""

import base64
import hashlib
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


def wheel(folder, name, version="1.0", requires=()):
    """Write a package whose module has `VERSION`, and whose command of the same name prints its name and version."""
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}.py", f"VERSION = {version!r}\ndef main(): print({name!r}, VERSION)\n")
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n")
        archive.writestr(f"{info}/RECORD", "")
    return path


class Index:
    def __init__(self, folder, password):
        self.folder, self.password, self.url = folder, password, None
        #: The paths that were asked for. While `open` is clear, the requests for wheels wait.
        self.requests, self.open = [], threading.Event()
        self.open.set()

    def add(self, name, version="1.0", requires=()):
        folder = wheel(self.folder / name, name, version, requires).parent
        sums = {each.name: hashlib.sha256(each.read_bytes()).hexdigest() for each in folder.glob("*.whl")}
        (folder / "index.html").write_text("".join(f'<a href="{n}#sha256={sums[n]}">{n}</a>' for n in sums))

    @property
    def url_with_password(self):
        return self.url.replace("://", f"://user:{self.password}@")

    @property
    def asked_for_wheel(self):
        return any(path.endswith(".whl") for path in self.requests)


class _Handler(SimpleHTTPRequestHandler):
    def __init__(self, index, *args):
        self.index = index
        super().__init__(*args, directory=index.folder)

    def send_head(self):
        expected = "Basic " + base64.b64encode(f"user:{self.index.password}".encode()).decode()
        if self.index.password and self.headers["Authorization"] != expected:
            return self.send_error(401)
        self.index.requests.append(self.path)
        if self.path.endswith(".whl"):
            self.index.open.wait()
        return super().send_head()

    def log_message(self, *_):
        pass


@contextmanager
def serve(folder, password=None):
    """Serve `greeting` 1.0 and 2.0, which need `words`."""
    index = Index(folder, password)
    index.add("words")
    for version in ("1.0", "2.0"):
        index.add("greeting", version, ["words"])
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, index)) as server:
        server.handle_error = lambda *_: None  # A killed client leaves a broken pipe.
        index.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield index
        finally:
            index.open.set()
            server.shutdown()
