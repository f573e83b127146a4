"""Where a model's requests go: URLs, headers, trusted certificates and proxies."""

import shutil
import ssl
import subprocess

import pytest
import trustme

from hercules_trio import Agent, ConfigError
from hercules_trio.models import OpenAIModel
from tests.support.provider import completion, failure
from tests.support.proxies import Proxy

KEY = "sk-test-0123456789abcdefghij"
OK = completion("ok")


async def ask(url, **settings):
    async with Agent(OpenAIModel("m", base_url=url, max_retries=0, **settings)) as agent:
        return await agent.handle("go")


@pytest.fixture(autouse=True)
def no_settings_in_the_environment(monkeypatch):
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def authority(tmp_path):
    """A new certificate authority. `file` holds its certificate, and `tls` is for a server."""
    made = trustme.CA()
    made.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    made.issue_cert("127.0.0.1", "model.test").configure_cert(made.tls)
    made.file = str(tmp_path / "Zertifikate für uns.pem")
    made.cert_pem.write_to_path(made.file)
    return made


def is_untrusted(result):
    error = result.error
    return "set ca_file" in error.message and not error.retryable and not result.usage.input_tokens


async def test_the_environment_may_name_a_file_of_certificates(provider, authority, monkeypatch):
    server = provider(OK, tls=authority.tls)
    assert is_untrusted(await ask(server.url))
    monkeypatch.setenv("SSL_CERT_FILE", authority.file)
    assert (await ask(server.url)).answer == "ok"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
async def test_the_environment_may_name_a_folder(provider, authority, tmp_path, monkeypatch):
    subprocess.run(["openssl", "rehash", tmp_path], check=True)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    assert (await ask(provider(OK, tls=authority.tls).url)).answer == "ok"


async def test_ca_file_replaces_the_environment(provider, authority, tmp_path, monkeypatch):
    trustme.CA().cert_pem.write_to_path(other := str(tmp_path / "other.pem"))
    monkeypatch.setenv("SSL_CERT_FILE", authority.file)
    assert is_untrusted(await ask(provider(OK, tls=authority.tls).url, ca_file=other))


async def test_a_model_does_not_inherit_the_trust_of_another(provider, authority):
    server = provider(OK, tls=authority.tls)
    async with Agent(OpenAIModel("m", base_url=server.url, ca_file=authority.file)) as trusting:
        assert (await trusting.handle("go")).answer == "ok"
        assert is_untrusted(await ask(server.url))
        assert (await trusting.handle("go")).answer == "ok"


async def test_a_certificate_for_another_host_is_refused(provider, authority):
    server = provider(OK, tls=authority.tls)
    result = await ask(server.url.replace("127.0.0.1", "localhost"), ca_file=authority.file)
    assert (result.error.retryable, server.bodies) == (False, [])


@pytest.mark.parametrize("content", [None, b"", b"not a certificate"])
async def test_an_unusable_ca_file_is_refused_on_opening(tmp_path, content):
    path = tmp_path / "ca.pem"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ConfigError, match=r"ca\.pem cannot be used"):
        await ask("https://127.0.0.1:1/v1", ca_file=str(path))


@pytest.mark.parametrize("scheme", ["http", "https", "socks5", "socks5h"])
async def test_a_tunnel_is_given_the_name_and_the_login_but_no_key(provider, authority, scheme):
    server = provider(OK, failure(400, "no"), tls=authority.tls)
    url = server.url.replace("127.0.0.1", "model.test")
    with Proxy(tls=authority.tls if scheme == "https" else None) as proxy:
        address = f"{scheme}://me:p%40ss@{proxy.address}"
        settings = {"proxy": address, "ca_file": authority.file, "api_key": KEY}
        assert (await ask(url, **settings)).answer == "ok"
        assert "of-the-proxy" not in (await ask(url, **settings)).error.message
    assert (proxy.asked[0], proxy.logins[0]) == (("model.test", server.server_port), "me:p@ss")
    assert KEY not in "".join(proxy.heads)
    assert "proxy-authorization" not in server.heads[0][1]


async def test_a_proxy_that_refuses_is_named_and_costs_nothing(provider, authority):
    server = provider(OK, tls=authority.tls)
    with Proxy(refuses=True) as proxy:
        result = await ask(server.url, proxy=f"http://me:pw@{proxy.address}")
    assert (result.error.kind, result.usage.input_tokens) == ("connection", 0)
    assert "403" in result.error.message and "proxy" in result.error.message
    assert "pw" not in result.error.message


async def test_a_proxy_in_the_settings_ignores_no_proxy(provider, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    proxy, direct = provider(completion("by proxy")), provider(OK)
    assert (await ask(direct.url, proxy=proxy.url.removesuffix("/v1"))).answer == "by proxy"


@pytest.mark.parametrize("proxy", ["ftp://host", "host:3128", "http://", "http://host:port"])
async def test_an_unusable_proxy_is_refused_on_opening(proxy):
    with pytest.raises(ConfigError, match="proxy cannot be used"):
        await ask("http://127.0.0.1:1/v1", proxy=proxy)


async def test_a_url_as_people_type_it(provider):
    proxy = provider(OK)
    url = "http://Bücher.test/my models/é/a%2Fb/v1/?api-version=1 2&q=%C3%A9"
    assert (await ask(url, proxy=proxy.url.removesuffix("/v1"))).answer == "ok"
    assert proxy.heads[0][0] == (
        "http://xn--bcher-kva.test/my%20models/%C3%A9/a%2Fb/v1/chat/completions"
        "?api-version=1%202&q=%C3%A9"
    )


async def test_headers_arrive_as_they_were_given(provider):
    server = provider(OK)
    given = {"x-empty": "", "host": "gateway.test", "accept": "text/event-stream"}
    await ask(server.url, headers=given)
    assert given.items() <= server.heads[0][1].items()
