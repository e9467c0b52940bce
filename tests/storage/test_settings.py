"""Whatever settings and credentials reach a store through flytekit also reach it through obstore."""

import datetime
import ipaddress
import json
import re
import ssl
import sys
from contextlib import closing
from types import SimpleNamespace

import fsspec
import pytest
from flytekit import FlyteContextManager
from flytekit.configuration import AzureBlobStorageConfig, DataConfig, S3Config
from flytekit.core.data_persistence import FileAccessProvider

from flytekitplugins.distributed import DistributedError
from flytekitplugins.distributed.flyte1.context import storage_of
from flytekitplugins.distributed.storage.backends import Backends
from flytekitplugins.distributed.storage.clouds import Azure, Gcs
from flytekitplugins.distributed.storage.files import Storage
from flytekitplugins.distributed.storage.object_store import ObjectStore
from flytekitplugins.distributed.storage.parts import PART_BYTES
from flytekitplugins.distributed.storage.retries import storage_errors
from tests.rigs.clouds import REAL, Proxy, refusal

ROLE = "arn:aws:iam::123456789012:role/trainer"
AZURITE = pytest.mark.parametrize("cloud", REAL[1:], indirect=True)


def as_flytekit(tmp_path, **config):
    access = FileAccessProvider(tmp_path / "sandbox", str(tmp_path / "raw"), DataConfig(**config))
    return storage_of(FlyteContextManager.current_context().with_file_access(access).build())


def stores_a_file(cloud, storage):
    storage.with_timeout(0).write(f"{cloud.uri}/run/file", b"text")
    return cloud.files(f"{cloud.uri}/run") == {"file": b"text"} and isinstance(storage.backends(cloud.uri), ObjectStore)


@pytest.fixture
def aws_config(cloud, tmp_path, monkeypatch):
    """Takes the key and the endpoint away, and returns a function that writes ~/.aws/config."""
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    return (tmp_path / "config").write_text


def test_flytes_endpoint_and_keys_come_before_the_environments(cloud, aws_config, tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "wrong")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9")
    cloud.proxy.rule = lambda request: (
        refusal(400, "InvalidToken") if "x-amz-security-token" in request.headers else None
    )
    s3 = S3Config(endpoint=cloud.proxy.url, access_key_id=cloud.key, secret_access_key=cloud.key)
    assert stores_a_file(cloud, as_flytekit(tmp_path, s3=s3))


def test_a_profile_gives_the_endpoint_and_a_program_that_prints_the_key(cloud, aws_config, tmp_path, monkeypatch):
    (tmp_path / "key").write_text(json.dumps({"Version": 1, "AccessKeyId": cloud.key, "SecretAccessKey": "secret"}))
    service = f"[services own]\ns3=\n  endpoint_url={cloud.proxy.url}"
    aws_config(f"[profile lab]\nservices=own\ncredential_process=cat {tmp_path}/key\n{service}")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")  # If the profile were ignored, nothing would leave.
    assert stores_a_file(cloud, Storage())


@pytest.mark.parametrize("action", ["AssumeRole", "AssumeRoleWithWebIdentity"])
def test_a_role_and_a_pods_identity_are_assumed(action, cloud, aws_config, tmp_path, monkeypatch):
    def sts(request):
        if f"Action={action}&".encode() in request.body:
            key = f"<AccessKeyId>{cloud.key}</AccessKeyId><SecretAccessKey>s</SecretAccessKey>"
            key += "<SessionToken>of the role</SessionToken><Expiration>2100-01-01T00:00:00Z</Expiration>"
            return 200, {}, f"<R><{action}Result><Credentials>{key}</Credentials></{action}Result></R>".encode()
        return None if request.headers["x-amz-security-token"] == "of the role" else refusal(400, "InvalidToken")

    cloud.proxy.rule = sts
    monkeypatch.setenv("AWS_ENDPOINT_URL", cloud.proxy.url)
    if action == "AssumeRole":
        own = "[profile own]\naws_access_key_id=a\naws_secret_access_key=b"
        aws_config(f"[default]\nrole_arn={ROLE}\nsource_profile=own\n{own}")
    else:
        (tmp_path / "token").write_text("of the pod")
        monkeypatch.setenv("AWS_ROLE_ARN", ROLE)
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    assert stores_a_file(cloud, Storage())


def test_a_key_that_comes_late_is_found(cloud, aws_config, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", cloud.proxy.url)
    storage = Storage(timeout=0)
    with pytest.raises(DistributedError, match="Unable to locate credentials") as raised, storage_errors("save"):
        storage.size(f"{cloud.uri}/file")
    aws_config(f"[default]\naws_access_key_id={cloud.key}\naws_secret_access_key=secret")
    assert raised.value.retryable and stores_a_file(cloud, storage)


def test_a_bucket_in_another_region_is_found_without_the_right_to_ask(cloud):
    def in_europe(request):
        if "/eu-west-3/" not in request.headers["authorization"]:
            return 400, {"x-amz-bucket-region": "eu-west-3"}, b""
        return (403, {"x-amz-bucket-region": "eu-west-3"}, b"") if request.method == "HEAD" else None

    cloud.proxy.rule = in_europe
    assert stores_a_file(cloud, Storage())


def test_a_private_certificate_is_trusted_only_with_its_bundle(cloud, tmp_path, monkeypatch):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives import serialization as s
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=store")
    years = [datetime.datetime(year, 1, 1) for year in (2020, 2100)]
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *years)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = builder.add_extension(address, False).sign(key, hashes.SHA256())
    (tmp_path / "certificate").write_bytes(certificate.public_bytes(s.Encoding.PEM))
    (tmp_path / "key").write_bytes(key.private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption()))
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    with closing(Proxy(cloud.forward, lambda listener: tls.wrap_socket(listener, server_side=True))) as secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{secure.port}")
        with pytest.raises(Exception, match="certificate verify failed"):
            stores_a_file(cloud, Storage())
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "certificate"))
        assert stores_a_file(cloud, Storage())


def test_an_option_that_only_s3fs_knows_is_never_dropped(cloud, tmp_path, monkeypatch, capsys):
    options = {"endpoint_url": cloud.proxy.url, "max_concurrency": 3}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    assert stores_a_file(cloud, Storage())
    options["s3_additional_kwargs"] = {"ServerSideEncryption": "AES256"}
    (tmp_path / "file").write_text("secret")
    Storage().copy(tmp_path / "file", f"{cloud.uri}/file")
    assert cloud.client().head_object(Bucket=cloud.bucket, Key="file")["ServerSideEncryption"] == "AES256"
    assert "because of s3_additional_kwargs.ServerSideEncryption" in capsys.readouterr().err


def test_a_registered_subclass_of_s3fs_is_used(cloud, monkeypatch):
    from s3fs import S3FileSystem

    class Encrypting(S3FileSystem):
        def __init__(self):
            super().__init__(endpoint_url=cloud.proxy.url, s3_additional_kwargs={"ServerSideEncryption": "AES256"})

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "s3", Encrypting)
    Storage().write(f"{cloud.uri}/file", b"secret")
    assert cloud.client().head_object(Bucket=cloud.bucket, Key="file")["ServerSideEncryption"] == "AES256"


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("s3://no such/file", "names no valid bucket"),
        ("s3://absent/file", "bucket does not exist"),
        ("s4://bucket/file", "Check the URI's scheme"),
        ("abfs://container/file", "names no storage account"),
    ],
)
def test_a_wrong_uri_fails_at_once_and_for_good(uri, message, cloud):
    with pytest.raises(DistributedError, match=message) as raised, storage_errors("save"):
        Storage(timeout=30).write(uri, b"")
    assert not raised.value.retryable


def test_another_scheme_goes_through_fsspec(tmp_path):
    (tmp_path / "file").write_bytes(content := bytes(range(256)) * (PART_BYTES // 100))
    storage, root = Storage(), f"memory://{tmp_path.name}/run*"
    assert storage.copy(tmp_path / "file", f"{root}/file") == storage.copy(f"{root}/file", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == content and storage.sizes(root) == {"file": len(content)}
    storage.remove_tree(root)
    assert not storage.names(root)


@pytest.mark.parametrize("cloud", ["gcs"], indirect=True)
class TestGcs:
    def test_missing_credentials_read_a_public_bucket_and_are_looked_for_again(self, cloud, tmp_path, monkeypatch):
        monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
        monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
        headers = {"etag": '"1"', "last-modified": "Sat, 02 Jan 2027 00:00:00 GMT"}
        cloud.proxy.rule = lambda request: (
            (200, headers, b"open") if request.method == "GET" else refusal(403, "AccessDenied")
        )
        storage = Storage(timeout=0)
        assert storage.read(f"{cloud.uri}/file") == b"open"
        with pytest.raises(DistributedError, match="credentials were not found") as raised, storage_errors("save"):
            storage.write(f"{cloud.uri}/file", b"")
        cloud.proxy.rule = lambda request: None
        cloud.hand_out_key()
        assert raised.value.retryable and stores_a_file(cloud, storage)

    def test_a_name_is_changed_at_most_once_a_second(self, cloud):
        storage = Storage(timeout=0)
        for text in (b"posted", b"saving"):
            storage.write(f"{cloud.uri}/run/lease", text)
        storage.remove(f"{cloud.uri}/run/lease")
        assert not cloud.too_soon and not cloud.files(f"{cloud.uri}/run")

    def test_a_role_without_multipart_uploads_sends_the_file_as_one_stream(self, cloud, tmp_path):
        details = "<Details>The account does not have storage.multipartUploads.create access to the object.</Details>"
        cloud.proxy.rule = lambda request: (
            refusal(403, "AccessDenied", details) if "?uploads" in request.target else None
        )
        streamed = SimpleNamespace(write_parts=lambda uri, *rest: local(uri).write_parts(str(tmp_path / "sent"), *rest))
        local, store = (
            lambda uri: Backends()(str(tmp_path)),
            ObjectStore(Gcs(cloud.uri, {"endpoint_url": cloud.proxy.url}), lambda reason: streamed),
        )
        (tmp_path / "file").write_bytes(content := bytes(range(256)) * (PART_BYTES // 100))
        Storage(lambda uri: store if "://" in uri else local(uri)).copy(tmp_path / "file", f"{cloud.uri}/file")
        assert (tmp_path / "sent").read_bytes() == content


@pytest.mark.parametrize(
    ("uri", "endpoint", "has_key"),
    [
        ("abfs://data/a/b", "https://flyte.blob.core.windows.net", True),
        ("abfss://data@flyte.dfs.core.windows.net/a/b", "https://flyte.blob.core.windows.net", True),
        ("abfs://flyte.dfs.core.windows.net/data/a/b", "https://flyte.blob.core.windows.net", True),
        ("abfs://data@other.dfs.core.windows.net/a/b", "https://other.blob.core.windows.net", False),
        ("az://data@other.blob.core.chinacloudapi.cn/a/b", "https://other.blob.core.chinacloudapi.cn", False),
    ],
)
@pytest.mark.parametrize("source", ["options", "variables"])
def test_the_account_in_an_azure_uri_counts_and_gets_no_other_accounts_key(uri, endpoint, has_key, source, monkeypatch):
    options = {"account_name": "flyte", "account_key": "a2V5"}
    for name in [*options] if source == "variables" else ():
        monkeypatch.setenv(f"AZURE_STORAGE_{name.upper()}", options.pop(name))
    bucket = Azure(uri, options)
    client = bucket.connect().client("any", {}, {})
    assert (client.config["endpoint"], client.config["container_name"], uri.removeprefix(bucket.uri)) == (
        endpoint,
        "data",
        "/a/b",
    )
    assert ("a2V5" in repr(client.credential_provider)) == has_key


@pytest.mark.parametrize("kind", ["ClientSecretCredential", "DefaultAzureCredential"])
def test_azures_principal_or_else_its_default_identity_gives_the_token(kind, tmp_path, monkeypatch):
    made, tokens = [], []

    def credential(*arguments):
        made.append(arguments)
        return SimpleNamespace(get_token=lambda *_, **__: SimpleNamespace(token="issued", expires_on=2**32))

    monkeypatch.setattr(f"azure.identity.{kind}", credential)
    principal = {"tenant_id": "t", "client_id": "c", "client_secret": "s"} if kind.startswith("Client") else {}
    storage = as_flytekit(tmp_path, azure=AzureBlobStorageConfig(account_name="flyte", **principal))
    with closing(Proxy(lambda request: tokens.append(request.headers["authorization"]) or (404, {}, b""))) as store:
        settings = Azure._settings
        monkeypatch.setattr(Azure, "_settings", lambda self: {**settings(self), "url": store.url})
        assert storage.size("abfs://data/file") is None
    assert made == [tuple(principal.values())] and set(tokens) == {"Bearer issued"}


@AZURITE
def test_an_azure_signature_reaches_the_store_and_no_error_shows_it(cloud, monkeypatch):
    from azure.storage.blob import generate_container_sas

    until = datetime.datetime(2100, 1, 1)
    token = generate_container_sas("account", cloud.bucket, cloud.key, permission="racwdl", expiry=until)
    text = f"BlobEndpoint={cloud.proxy.url}/account;SharedAccessSignature={token}"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    storage = Storage(timeout=0)
    assert stores_a_file(cloud, storage)
    storage.remove_tree(f"{cloud.uri}/run")
    assert not cloud.files(f"{cloud.uri}/run")
    cloud.proxy.rule = lambda request: (500, {}, b"")
    for call in (storage.read, storage.names, storage.remove, storage.size):
        with pytest.raises(OSError, match="500") as raised:
            call(f"{cloud.uri}/file")
        assert not re.search("sig=(?!REDACTED)", str(raised.value))
