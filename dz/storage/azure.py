"""Azure Blob Storage, through adlfs.

adlfs reads the options and supplies the client of Azure's SDK. The requests are made here, because its methods cannot
name the version to read or replace, upload from a stream, delete in batches, or shorten their retries.
"""

import asyncio
import contextlib
import uuid
import weakref
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import fsspec
from azure.core import MatchConditions, exceptions
from azure.storage.blob.aio import BlobPrefix

from dz.storage import urls
from dz.storage.backend import ABSENT, Capabilities, ChangedError, Entry, StorageFailedError
from dz.storage.http import TRANSIENT_STATUSES, HttpService, quoted_etag, transient_failure
from dz.storage.service import ListingPage, NoBucketError, NotLoggedInError, TransientError
from dz.storage.transfers import UploadSegment

_CONNECTION_ERRORS = (exceptions.ServiceRequestError, exceptions.ServiceResponseError, exceptions.IncompleteReadError)
_BAD_LOGIN_CODES = {"AuthenticationFailed", "InvalidAuthenticationInfo", "NoAuthenticationInformation"}


class _NoAzureLoginError(NotLoggedInError):
    """Azure wants credentials, or other ones."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"{problem}. Run `az login`, set AZURE_STORAGE_CONNECTION_STRING, or pass storage_options="
            '{"account_name": ..., "account_key": ...} or a "sas_token" that has not expired; on a cluster, every '
            "worker needs credentials too",
            hint={"storage_options": {"account_name": ..., "account_key": ...}},
        )


class _Address(NamedTuple):
    """What a URL names. `blob` is empty for the container itself."""

    container: str
    blob: str
    version_id: str | None


@dataclass
class _BlockUpload:
    """An upload in progress. `offsets` are those of the blocks that were sent."""

    replacing: str | None
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    offsets: list[int] = field(default_factory=list)

    def block_id(self, offset: int) -> str:
        return f"{self.name}{offset:016x}"  # All blocks of a blob must have names of one length.


class AzureService(HttpService):
    """One container of a storage account. The version of a blob is its ETag, with the quotes."""

    capabilities = Capabilities(concurrency=32, pinned_reads=True, conditional_puts=True, checksummed_uploads=True)
    deletes_per_request = 256
    may_ignore_conditions = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.filesystems: list[Any] = []
        timeouts = {
            name: options[name] for name in ("timeout", "connection_timeout", "read_timeout") if name in options
        }
        self.request_options = {"retry_total": 0, **timeouts}
        super().__init__(url, options)

    def connect(self) -> None:
        own = {"loop": self.loop, "asynchronous": True, "skip_instance_cache": True}
        self.filesystem = fsspec.url_to_fs(self.url, **{**self.options, **own})[0]
        self.filesystems.append(self.filesystem)
        # At exit its finalisers would wait for the loop, which in a forked child never answers. `close` replaces them.
        for reference in weakref.getweakrefs(self.filesystem):
            if isinstance(finaliser := getattr(reference, "__callback__", None), weakref.finalize):
                finaliser.detach()

    async def close(self) -> None:
        for filesystem in self.filesystems:
            await filesystem.service_client.close()
            if asyncio.iscoroutinefunction(getattr(filesystem.credential, "close", None)):
                await filesystem.credential.close()

    def is_transient(self, error: Exception, failures: int) -> bool:
        return isinstance(error, _CONNECTION_ERRORS) or super().is_transient(error, failures)

    def stat(self, url: str) -> Entry | None:
        if not _address(url).blob:
            return None
        properties = self._properties(url)
        # Some tools mark a folder with an empty blob of the same name.
        is_folder = not properties.size and (_is_folder(properties) or self.list_folder(url, None, None, 1).files)
        return None if is_folder else Entry(url, properties.size, quoted_etag(properties.etag))

    def list_folder(self, url: str, depth: int | None, token: str | None, most: int | None = None) -> ListingPage:
        container, blob, _ = _address(url)
        prefix = blob.rstrip("/") + "/" if blob else ""

        async def request() -> ListingPage:
            client = self.filesystem.service_client.get_container_client(container)
            # With a depth it goes folder by folder, so that what lies deeper costs nothing.
            listing = client.list_blobs if depth is None else client.walk_blobs
            items = listing(prefix or None, include=["metadata"], results_per_page=most, **self.request_options)
            pages, files, folders = items.by_page(token), [], []
            async for item in await anext(pages):
                item_url = urls.join(url, item.name.removeprefix(prefix))
                if isinstance(item, BlobPrefix):
                    folders.append(item_url)
                elif not _is_folder(item):
                    files.append(Entry(item_url, item.size, quoted_etag(item.etag)))
            return ListingPage(files, folders, pages.continuation_token)

        page: ListingPage = self._call(url, request())
        return page

    def read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        wanted_version = version
        if start < 0:  # Azure has no range that counts from the end.
            properties = self._properties(url)
            start, version = max(0, properties.size + start), version or properties.etag
        length = None if stop is None else stop - start

        async def download(blob: Any, **options: Any) -> bytes:
            options.update(_condition(version), version_id=_address(url).version_id, decompress=False)
            stream = await blob.download_blob(start, length, **options)
            data: bytes = await stream.readall()
            if version is not None and quoted_etag(stream.properties.etag) != quoted_etag(version):
                raise ChangedError
            blob_size = int(stream.properties.content_range.rpartition("/")[2])
            if len(data) != len(range(blob_size)[start:stop]):
                raise TransientError("a reply that was cut short")
            return data

        try:
            return bytes(self._call_blob(url, download))
        except EOFError:
            return b""
        except ChangedError:
            if wanted_version is None:
                raise TransientError("a blob that changed between two requests") from None
            raise

    def put(self, url: str, segment: UploadSegment, replacing: str | None) -> str:
        data = bytes(segment.data)
        checked = {"overwrite": True, "validate_content": True}
        reply = self._write_if(url, replacing, lambda blob, **options: blob.upload_blob(data, **checked, **options))
        return quoted_etag(reply["etag"])

    def begin_upload(self, url: str, replacing: str | None) -> _BlockUpload:
        return _BlockUpload(replacing)

    def continue_upload(self, url: str, upload: _BlockUpload, segment: UploadSegment) -> None:
        if segment.start not in upload.offsets:
            block = upload.block_id(segment.start), bytes(segment.data)
            self._call_blob(url, lambda blob, **options: blob.stage_block(*block, validate_content=True, **options))
            upload.offsets.append(segment.start)
        if segment.is_last:
            blocks = list(map(upload.block_id, upload.offsets))
            self._write_if(url, upload.replacing, lambda blob, **options: blob.commit_block_list(blocks, **options))

    def cancel_upload(self, url: str, upload: _BlockUpload) -> None:
        """Azure has no such request. It drops the blocks with the blob's next write, or after a week."""

    def copy(self, url: str, target: str) -> None:
        async def request(blob: Any, **options: Any) -> None:
            status = (await blob.start_copy_from_url(self._blob(url).url, **options))["copy_status"]
            while status == "pending":
                await asyncio.sleep(0.2)
                status = (await blob.get_blob_properties(**options)).copy.status
            if status != "success":
                raise TransientError("a copy that did not finish")

        self._call_blob(target, request)

    def delete_if(self, url: str, version: str) -> None:
        self._call_blob(url, lambda blob, **options: blob.delete_blob(**_condition(version), **options))

    def delete(self, url: str, *more_urls: str) -> None:
        async def batch() -> None:
            client = self.filesystem.service_client.get_container_client(_address(url).container)
            names = [_address(each).blob for each in (url, *more_urls)]
            options = {"raise_on_any_failure": False, "raw_request_hook": _plain_boundary, **self.request_options}
            parts = await client.delete_blobs(*names, **options)
            replies = [reply async for reply in parts]
            for reply in replies:
                code = reply.headers.get("x-ms-error-code", "")
                if reply.status_code >= 300 and code != "BlobNotFound":
                    raise self._failure(url, reply.status_code, code)
            if len(replies) != len(names):
                raise TransientError("a reply that was cut short")

        if more_urls:
            with contextlib.suppress(StorageFailedError):  # Not every kind of account and token allows batches.
                self._call(url, batch())
                return
        for each in (url, *more_urls):
            with contextlib.suppress(FileNotFoundError):
                self._call_blob(each, lambda blob, **options: blob.delete_blob(**options))

    def _properties(self, url: str) -> Any:
        version_id = _address(url).version_id
        return self._call_blob(url, lambda blob, **options: blob.get_blob_properties(version_id=version_id, **options))

    def _write_if(self, url: str, replacing: str | None, request: Callable[..., Awaitable[Any]]) -> Any:
        try:
            return self._call_blob(url, lambda blob, **options: request(blob, **_condition(replacing), **options))
        except FileNotFoundError:
            raise ChangedError from None

    def _blob(self, url: str) -> Any:
        container, blob, _ = _address(url)
        return self.filesystem.service_client.get_blob_client(container, blob)

    def _call_blob(self, url: str, request: Callable[..., Any]) -> Any:
        """Await `request(blob_client, **options)`."""
        return self._call(url, request(self._blob(url), **self.request_options))

    def _call(self, url: str, request: Any) -> Any:
        try:
            return self.run(request)
        except _CONNECTION_ERRORS:
            raise
        except exceptions.HttpResponseError as error:
            if error.response is not None and error.status_code and error.status_code >= 300:
                raise self._failure(url, error.status_code, error.response.headers.get("x-ms-error-code", "")) from None
            if isinstance(error, exceptions.ClientAuthenticationError):
                raise _NoAzureLoginError("no credentials were found, or they gave no token") from None
            raise TransientError("a reply that was cut short") from None

    def _failure(self, url: str, status: int, code: str) -> Exception:
        """By status and code alone, since Azure's messages quote signatures."""
        answer = f"{status} {code}".strip()
        if status in TRANSIENT_STATUSES or code == "Md5Mismatch":
            return transient_failure(status, answer)
        if code == "ContainerNotFound":
            return NoBucketError(_address(url).container, "container")
        # Another write to the blob drops the blocks that an upload has sent.
        if status == 412 or code in ("BlobAlreadyExists", "InvalidBlockList"):
            return ChangedError()
        if status in (404, 416):
            return FileNotFoundError() if status == 404 else EOFError()
        if status == 401 or code in _BAD_LOGIN_CODES:
            return _NoAzureLoginError(f"the credentials were not accepted ({answer})")
        if code == "AuthorizationFailure":
            return _NoAzureLoginError(f"the credentials were not accepted, or not from this network ({answer})")
        if status == 403:
            return StorageFailedError(
                f"permission was denied ({answer}). Check which account the credentials belong to, and that it has the "
                "role Storage Blob Data Reader to read, or Storage Blob Data Contributor to write; a SAS token needs "
                'the permissions "rl" or "rwdl"'
            )
        return StorageFailedError(f"Azure refused the request ({answer})")


def _address(url: str) -> _Address:
    """The URL begins with `CONTAINER`, `CONTAINER@ACCOUNT.HOST` or `ACCOUNT.HOST/CONTAINER`."""
    host, _, path = url.partition("://")[2].partition("/")
    if "@" not in host and ".core.windows.net" in host:
        host, _, path = path.partition("/")
    blob, _, version_id = path.partition("?versionid=")
    return _Address(host.partition("@")[0], blob, version_id or None)


def _condition(version: str | None) -> dict[str, Any]:
    if version is None:
        return {}
    if version == ABSENT:
        return {"match_condition": MatchConditions.IfMissing}
    return {"etag": version, "match_condition": MatchConditions.IfNotModified}


def _plain_boundary(call: Any) -> None:
    """The SDK puts "=" into a batch's boundary and does not quote it, which Azure's own emulator cannot read."""
    request = call.http_request
    kind, _, boundary = request.headers["Content-Type"].partition("boundary=")
    plain = boundary.replace("=", "x")
    request.headers["Content-Type"] = f"{kind}boundary={plain}"
    request.set_bytes_body(request.body.replace(boundary.encode(), plain.encode()))


def _is_folder(properties: Any) -> bool:
    """Accounts with a hierarchical namespace, and adlfs, list a folder as an empty blob with a mark."""
    marks = {name.lower(): value for name, value in (properties.metadata or {}).items()}
    return "true" in (marks.get("hdi_isfolder"), marks.get("is_directory"))
