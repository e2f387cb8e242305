"""The server fetches a URL or reads a file only where a flag allows it. All hosts are loopback."""

import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from headrace.errors import InvalidRequestError, OverloadedError, StartupError
from headrace.frontend.images import sources
from tests.support.image_files import image_part, noise, pictures, saved

HOST = "127.0.0.1"


@pytest.fixture(scope="module")
def _site():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.seen.append(self.path)
            kind, _, rest = self.path[1:].partition("/")
            self.send_response({"to": 302, "loop": 307, "missing": 404}.get(kind, 200))
            self.send_header("Location", unquote(rest) if kind == "to" else "/loop")
            self.end_headers()
            if kind == "slow":
                site.ending.wait()
            with suppress(OSError):
                self.wfile.write(site.file)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((HOST, 0), Handler) as site:
        site.url, site.ending = f"http://{HOST}:{site.server_port}", threading.Event()
        threading.Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        yield site
        site.ending.set()
        site.shutdown()


@pytest.fixture
def site(_site):
    _site.seen, _site.file = [], saved(noise())
    return _site


def test_an_allowed_host_is_fetched_through_redirects_and_anew_each_time(preparer, site):
    prepare, part = preparer(allowed_media_domains=HOST), image_part(f"{site.url}/to/%2Fcat.png")
    first = prepare([part])
    assert pictures(first) == [noise()] and site.seen == ["/to/%2Fcat.png", "/cat.png"]
    assert first.spans[0].digest == prepare([image_part(noise())]).spans[0].digest
    site.file = saved(noise(seed=1))
    second = prepare([part])
    assert pictures(second) == [noise(seed=1)] and second.spans[0].digest != first.spans[0].digest


@pytest.mark.parametrize("hosts", [None, "localhost", ["127.0.0.11", "27.0.0.1"]])
@pytest.mark.parametrize("login", ["", "localhost@", "localhost:80@"])
def test_any_other_host_is_never_contacted(preparer, site, hosts, login):
    url = site.url.replace("//", f"//{login}")
    with pytest.raises(InvalidRequestError, match=f"'{HOST}', which is not in --allowed-media-dom"):
        preparer(allowed_media_domains=hosts)([image_part(url)])
    assert site.seen == []


def test_a_redirect_cannot_leave_the_allowed_hosts(preparer, site, tmp_path):
    (tmp_path / "cat.png").write_bytes(site.file)
    prepare = preparer(allowed_media_domains=HOST, allowed_local_media_path=str(tmp_path))
    targets = {
        f"//localhost:{site.server_port}/cat.png": "redirects to the host 'localhost'",
        (tmp_path / "cat.png").as_uri(): "which is not a valid http or https URL",
    }
    for target, reason in targets.items():
        with pytest.raises(InvalidRequestError, match=reason):
            prepare([image_part(f"{site.url}/to/{quote(target, safe='')}")])
    assert [path[:4] for path in site.seen] == ["/to/", "/to/"]


@pytest.mark.parametrize(
    ("path", "limits", "reason"),
    [
        ("/missing", {}, "the status is 404"),
        ("/loop", {}, "redirects more than 5 times"),
        ("/slow", {"FETCH_SECONDS": 0.05}, "did not arrive within"),
        ("/large", {"MAX_FILE_BYTES": 100}, "is larger than"),
        ("00000/port", {}, "not a valid http or https URL"),
    ],
)
def test_a_fetch_that_fails_says_why(preparer, site, monkeypatch, path, limits, reason):
    for name, value in limits.items():
        monkeypatch.setattr(sources, name, value)
    prepare = preparer(allowed_media_domains=HOST)
    with pytest.raises(InvalidRequestError, match=f"image 1 of 1 .*{reason}"):
        prepare([image_part(site.url + path)])
    bodies = prepare.processor.intake.bodies
    assert bodies.free == bodies.size


def test_a_fetched_file_needs_room_among_the_bodies(preparer, site):
    prepare = preparer(allowed_media_domains=HOST)
    prepare.processor.intake.bodies.free = 100
    with pytest.raises(OverloadedError):
        prepare([image_part(site.url)])


def test_a_file_is_read_only_inside_the_allowed_folder(preparer, tmp_path):
    folder, beside = tmp_path / "photos", tmp_path / "photos-private"
    for each in folder, beside:
        each.mkdir()
        (each / "my café.png").write_bytes(saved(noise()))
    (folder / "link.png").symlink_to(beside / "my café.png")
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    prepare, inside = preparer(allowed_local_media_path=str(folder)), folder / "my café.png"
    for url in inside.as_uri(), f"file://{inside}", f"file://localhost{inside}":
        assert pictures(prepare([image_part(url)])) == [noise()]

    outside = "outside the folder of --allowed-local-media-path"
    refusals = {
        "../photos-private/my café.png": outside,
        "%2e%2e/photos-private/absent.png": outside,
        "link.png": outside,
        "loop/../link.png": outside,
        "a%00b": outside,
        "absent.png": "No such file",
        "pipe": "not a regular file",
    }
    for name, reason in refusals.items():
        with pytest.raises(InvalidRequestError, match=reason):
            prepare([image_part(f"file://{folder}/{name}")])
    with pytest.raises(InvalidRequestError, match="needs --allowed-local-media-path"):
        preparer()([image_part(inside.as_uri())])
    with pytest.raises(StartupError, match="is not a folder"):
        preparer(allowed_local_media_path=str(inside))
