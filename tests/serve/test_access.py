"""What a request may make the server read or fetch. Every address here is this test's own loopback mock."""

from ipaddress import ip_address

import pytest

from tests.support.helpers import encoded, loopback_server, noise
from tests.support.server import CHAT, asking, image_part, refusal, serving
from vlm.inputs.access import is_public


@pytest.mark.parametrize(
    "address",
    """127.0.0.1 127.8.9.1 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 192.0.0.8 224.0.0.1
    255.255.255.255 :: ::1 fe80::1 fc00::1 fec0::1 ff02::1 ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1
    2002:7f00:1::""".split(),  # noqa: SIM905
)
def test_addresses_that_are_not_public(address):
    assert not is_public(ip_address(address))


@pytest.mark.parametrize("address", ["1.2.3.4", "172.32.0.1", "2a00::1", "::ffff:1.2.3.4", "64:ff9b::1.2.3.4"])
def test_public_addresses(address):
    assert is_public(ip_address(address))


def messages_on_every_route(server, source):
    """What each route that takes an image says about it; None where it is accepted."""
    said = []
    for route in (CHAT, "/v1/embeddings", "/pooling", "/tokenize"):
        response = server.post(route, messages=[asking(image_part(source))], max_tokens=1)
        said.append(None if response.is_success else refusal(response)["message"])
    frame = server.ask("/worker_generate", prompt="$$<image>$$", images=[source], max_new_tokens=1)
    return [*said, frame["text"] if frame["error_code"] else None]


@pytest.fixture(scope="module")
def mock():
    seen = []

    def respond(handler):
        seen.append((handler.path, handler.headers["User-Agent"], handler.headers["Host"]))
        port = handler.server.server_port
        targets = {"/moved": "/image", "/elsewhere": f"http://127.0.0.1:{port}/secret", "/loop": "/loop"}
        if handler.path in targets:
            handler.reply(302, Location=targets[handler.path])
        else:
            handler.reply(200, b"x" * 30_000 if handler.path == "/large" else encoded(noise(1)))

    with loopback_server(respond) as url:
        yield url.rpartition(":")[2], seen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("media")
    (root / "open").mkdir()
    for name in ("open/in side.png", "secret.png", "open-secret.png"):
        noise(1).save(root / name)
    (root / "open/link.png").symlink_to(root / "secret.png")
    return root


@pytest.fixture(scope="module")
def opened(tiny_qwen, folder):
    flags = ["--allowed-local-media-path", folder / "open", "--allowed-media-domains", "localhost"]
    with serving(tiny_qwen, *flags, "--max-image-size", "20KB") as started:
        yield started


def test_by_default_no_file_and_no_private_address(server, mock, folder):
    port, seen = mock
    seen.clear()
    for source in (str(folder / "secret.png"), f"file://{folder}/secret.png"):
        assert all("--allowed-local-media-path" in said for said in messages_on_every_route(server, source))
    for host in ("127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"):
        assert all("not a public address" in said for said in messages_on_every_route(server, f"http://{host}:{port}/"))
    assert seen == []


def test_only_files_inside_the_folder(opened, folder):
    for source in (f"{folder}/open/in side.png", f"file://{folder}/open/in%20side.png", "in side.png"):
        assert not any(messages_on_every_route(opened, source))
    for name in ("secret.png", "open-secret.png", "open/../secret.png", "open/link.png", "missing.png"):
        assert all("--allowed-local-media-path" in said for said in messages_on_every_route(opened, f"{folder}/{name}"))


def test_a_named_host_is_fetched_and_each_redirect_is_checked(opened, mock):
    port, seen = mock
    seen.clear()
    assert not any(messages_on_every_route(opened, f"http://localhost:{port}/moved"))
    assert seen[:2] == [(path, "vlm", f"localhost:{port}") for path in ("/moved", "/image")]
    for path, cause in [("elsewhere", "--allowed-media-domains"), ("loop", "redirects"), ("large", "max_image_size")]:
        assert all(cause in said for said in messages_on_every_route(opened, f"http://localhost:{port}/{path}"))
    assert "/secret" not in [path for path, *_ in seen]
