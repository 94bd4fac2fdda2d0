"""Web pages of other sites are refused, and ordinary clients are not."""

import shutil
import socket
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tritonclient.grpc
from playwright.sync_api import sync_playwright
from tritonclient.utils import InferenceServerException

from onnxjit.serve.config import read_config
from onnxjit.serve.errors import Forbidden
from tests.serve.harness import DESTROY, ERROR, HOST, frame, http_request

UNLOAD = "/v2/repository/models/tiny/unload"
FOREIGN = "https://elsewhere.example"
ANYWHERE = "--host=0.0.0.0"


def admits(flags, *, is_tls=False, **headers):
    """Nothing listens here, whatever `--host` says."""
    arguments = ["--http-port=0", "--model-dir=.", *flags.split()]
    sites = read_config("server", arguments, {}, takes_files=False).sites()
    given = {name.replace("_", "-").encode(): value.encode() for name, value in headers.items()}
    try:
        sites.check(given, is_tls=is_tls)
    except Forbidden:
        return False
    return True


@pytest.mark.parametrize(
    "flags, hosts, is_admitted",
    [
        ("", "127.0.0.1:8080 [::1]:80 10.1.2.3 LocalHost. a.localhost host.docker.internal", True),
        ("", socket.gethostname(), True),
        ("", "a.example localhost.a.example 127.0.0.1.a.example notlocalhost printer.local", False),
        ("--host=models.example", "models.example:8080", True),
        # A probe, a service of Compose, and services of Kubernetes.
        (ANYWHERE, "10.0.3.7:8080 models:80 a.default.svc a.default.svc.cluster.local", True),
        (ANYWHERE, "a.example a.svc.example local.example", False),
        ("--api-key=secret", "a.example", True),
        ("--api-key=secret --allowed-hosts=a.example", "b.example", False),
        ("--allowed-hosts=A.example:443,*.b.example", "a.example x.b.example:80 localhost", True),
        ("--allowed-hosts=a.example,*.b.example", "x.a.example xb.example", False),
        ("--allowed-hosts=*", "a.example", True),
    ],
)
def test_hosts(flags, hosts, is_admitted):
    assert {admits(flags, host=host) for host in hosts.split()} == {is_admitted}


def test_a_certificate_vouches_for_the_host():
    assert admits("", is_tls=True, host="a.example")
    assert not admits("", is_tls=True, host="a.example", origin=FOREIGN)


@pytest.mark.parametrize(
    "flags, origins, site, is_admitted",
    [
        ("", "http://localhost:8080", None, True),
        ("", f"{FOREIGN} null http://localhost:3000 http://localhost", None, False),
        ("", "http://localhost:8080", "cross-site", False),
        ("", "https://proxy.example", "same-origin", True),
        ("--api-key=secret --allowed-hosts=*", FOREIGN, None, False),
        ("--allowed-origins=HTTPS://elsewhere.example:443/", FOREIGN, "cross-site", True),
        (f"--allowed-origins={FOREIGN}", f"{FOREIGN}.a {FOREIGN}:1 null", None, False),
        ("--allowed-origins=http://[::1]:3000", "http://[::1]:3000", None, True),
        ("--allowed-origins=*", f"{FOREIGN} null", None, True),
    ],
)
def test_origins(flags, origins, site, is_admitted):
    headers = {"host": "localhost:8080"} | ({"sec_fetch_site": site} if site else {})
    assert {admits(flags, origin=each, **headers) for each in origins.split()} == {is_admitted}


def is_loaded(server):
    return server.request("GET", "/api/sessions/tiny/1").status == 200


@pytest.mark.parametrize(
    "headers, flag",
    [
        ({"Origin": FOREIGN, "Content-Type": "text/plain"}, "--allowed-origins"),
        ({"Host": "rebound.example"}, "--allowed-hosts"),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, "--allowed-hosts"),
    ],
)
def test_every_route_is_guarded(server, headers, flag):
    routes = [("GET", path) for path in ("/health", "/docs/", "/metrics", "/api/sessions", "/v2")]
    routes += [("POST", UNLOAD), ("POST", "/api/sessions"), ("DELETE", "/api/sessions/tiny/1")]
    for method, path in routes:
        reply = server.request(method, path, None, headers)
        assert (reply.status, flag in reply.json["error"]) == (403, True)
    assert is_loaded(server)


def test_no_spelling_hides_a_site(server):
    own = f"Origin: http://{HOST}"
    for request in (
        http_request("POST", f"http://rebound.example{UNLOAD}"),
        http_request("POST", UNLOAD, None, f"Origin: {FOREIGN}", own),
        http_request("POST", UNLOAD, None, own, f"Origin: {FOREIGN}"),
    ):
        with server.connect() as wire:
            assert wire.send(request).read_http().status == 403
    assert is_loaded(server)


def test_a_frame_in_the_body_of_a_post_is_not_obeyed(server):
    request = http_request("POST", "/", frame(DESTROY, {"model": "tiny", "version": "1"}))
    with server.connect("tcp") as wire:
        assert wire.send(request).read_frame().status == ERROR
        assert wire.is_closed()
    assert is_loaded(server)


def test_a_page_behind_a_grpc_proxy_is_refused(server):
    with (
        tritonclient.grpc.InferenceServerClient(server.address("grpc")) as client,
        pytest.raises(InferenceServerException, match="PERMISSION_DENIED"),
    ):
        client.unload_model("tiny", headers={"origin": FOREIGN})
    assert is_loaded(server)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_a_page_of_another_site_unloads_nothing(server):
    post = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).catch(() => {})"
    destroy = frame(DESTROY, {"model": "tiny", "version": "1"}).decode()

    def refusals():
        return [server.metric("onnxjit_replies_total", status=each) for each in ("403", "400")]

    before = refusals()
    with ThreadingHTTPServer((HOST, 0), SimpleHTTPRequestHandler) as site, sync_playwright() as api:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        browser = api.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.goto(f"http://{HOST}:{site.server_port}/absent")
        for listener in ("http", "tcp", "grpc"):
            page.evaluate(post, [f"http://{server.address(listener)}{UNLOAD}", destroy])
        browser.close()
        site.shutdown()
    assert all(now > then for now, then in zip(refusals(), before, strict=True))
    assert is_loaded(server)
