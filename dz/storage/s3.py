"""Amazon S3, and the servers that speak its protocol, through s3fs.

s3fs reads the options and supplies botocore's client. The requests are made here, because its methods cannot name the
version to replace, have the server check an upload, or shorten their retries.
"""

import contextlib
import functools
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import botocore.exceptions
import fsspec

from dz.storage import urls
from dz.storage.backend import ABSENT, Capabilities, ChangedError, Entry, NoConditionsError, StorageFailedError
from dz.storage.http import TRANSIENT_STATUSES, HttpService, checked_range, quoted_etag, range_header, transient_failure
from dz.storage.secrets import scrub
from dz.storage.service import ListingPage, NoBucketError, NotLoggedInError, ThrottledError, TransientError
from dz.storage.transfers import UploadSegment

_CONNECTION_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    botocore.exceptions.CredentialRetrievalError,
)
_BAD_LOGIN_CODES = {
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
_TRANSIENT_CODES = {"BadDigest", "ConditionalRequestConflict", "IncompleteBody", "InternalError", "RequestTimeout"}
_UPLOAD_MARK = "dz-upload"  # The metadata by which an upload knows its own object after a lost reply.


class _NoAwsLoginError(NotLoggedInError):
    """S3 wants credentials, or other ones."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"{problem}. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or pass storage_options="
            '{"key": ..., "secret": ...}, or {"anon": True} for a public bucket; on a cluster, every worker needs '
            "credentials too",
            hint={"storage_options": {"key": ..., "secret": ...}},
        )


class _LostUploadError(StorageFailedError):
    """S3 no longer knows an upload: it is complete, or was given up."""


@dataclass
class _MultipartUpload:
    """An upload in progress. `tags` has the ETag of each part that was sent, by the part's offset."""

    upload_id: str
    mark: str
    replacing: str | None
    tags: dict[int, str] = field(default_factory=dict)


class S3Service(HttpService):
    """One bucket of S3. The version of an object is its ETag, with the quotes."""

    capabilities = Capabilities(concurrency=32, pinned_reads=True, conditional_puts=True, checksummed_uploads=True)
    deletes_per_request = 1000
    may_ignore_conditions = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.clients: set[Any] = set()
        super().__init__(url, options)

    def connect(self) -> None:
        given = self.options.get("config_kwargs") or {}
        config = {
            "max_pool_connections": 100,
            # Every upload has an MD5, which makes these further passes over its bytes needless.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            **given,
            "s3": {"payload_signing_enabled": False, **given.get("s3", {})},
            "retries": {"total_max_attempts": 1},
        }
        own = {"loop": self.loop, "asynchronous": True, "skip_instance_cache": True, "version_aware": True}
        self.filesystem = fsspec.filesystem("s3", **{**self.options, **own, "config_kwargs": config})

    async def close(self) -> None:
        for client in self.clients:
            await client.close()

    def is_transient(self, error: Exception, failures: int) -> bool:
        if isinstance(error, botocore.exceptions.SSLError | botocore.exceptions.CredentialRetrievalError):
            return failures < 3
        return isinstance(error, _CONNECTION_ERRORS) or super().is_transient(error, failures)

    def needs_reconnect(self, error: Exception) -> bool:
        return super().needs_reconnect(error) and not self.filesystem.anon

    def stat(self, url: str) -> Entry | None:
        if not self._object(url)["Key"]:
            return None
        try:
            # A refused HEAD has no body, so it cannot say what is wrong, or whether it is the bucket that is missing.
            reply = self._call("get_object", url, Range="bytes=0-0")
            size = int(reply.get("ContentRange", "").rpartition("/")[2] or reply["ContentLength"])
        except EOFError:
            reply = self._call("head_object", url)
            size = reply["ContentLength"]
        # Some tools mark a folder with an empty object of the same name.
        is_folder = not size and self.list_folder(url, None, None, MaxKeys=1).files
        return None if is_folder else Entry(url, size, quoted_etag(reply["ETag"]))

    def list_folder(self, url: str, depth: int | None, token: str | None, **query: Any) -> ListingPage:
        key = self._object(url)["Key"].rstrip("/")
        prefix = f"{key}/" if key else ""
        delimiter = None if depth is None else "/"  # Folder by folder, so that what lies deeper costs nothing.
        page = self._call("list_objects_v2", url, Prefix=prefix, Delimiter=delimiter, ContinuationToken=token, **query)
        files = [
            Entry(urls.join(url, item["Key"].removeprefix(prefix)), item["Size"], quoted_etag(item["ETag"]))
            for item in page.get("Contents", ())
        ]
        folders = [urls.join(url, item["Prefix"].removeprefix(prefix)) for item in page.get("CommonPrefixes", ())]
        return ListingPage(files, folders, page.get("NextContinuationToken"))

    def read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        try:
            reply = self._call("get_object", url, IfMatch=version, **range_header(start, stop))
        except EOFError:
            return b""
        if version not in (None, quoted_etag(reply["ETag"])):
            raise ChangedError
        names = {"ContentRange": "Content-Range", "ContentLength": "Content-Length"}
        return checked_range({names[key]: str(reply[key]) for key in names if key in reply}, reply["Body"], start, stop)

    def put(self, url: str, segment: UploadSegment, replacing: str | None) -> str:
        reply = self._write_if("put_object", url, replacing, Body=bytes(segment.data), ContentMD5=segment.md5())
        return quoted_etag(reply["ETag"])

    def begin_upload(self, url: str, replacing: str | None) -> _MultipartUpload:
        mark = uuid.uuid4().hex
        metadata = {**self.filesystem.s3_additional_kwargs.get("Metadata", {}), _UPLOAD_MARK: mark}
        upload_id = self._call("create_multipart_upload", url, Metadata=metadata)["UploadId"]
        return _MultipartUpload(upload_id, mark, replacing)

    def continue_upload(self, url: str, upload: _MultipartUpload, segment: UploadSegment) -> None:
        if segment.start not in upload.tags:
            part = {"PartNumber": len(upload.tags) + 1, "Body": bytes(segment.data), "ContentMD5": segment.md5()}
            upload.tags[segment.start] = self._call("upload_part", url, UploadId=upload.upload_id, **part)["ETag"]
        if not segment.is_last:
            return
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(upload.tags.values(), 1)]
        whole = {"UploadId": upload.upload_id, "MultipartUpload": {"Parts": parts}}
        try:
            self._write_if("complete_multipart_upload", url, upload.replacing, **whole)
        except _LostUploadError:
            with contextlib.suppress(FileNotFoundError):
                metadata = self._call("head_object", url)["Metadata"]
                if {name.lower(): value for name, value in metadata.items()}.get(_UPLOAD_MARK) == upload.mark:
                    return
            if upload.replacing:
                raise ChangedError from None  # S3 gives up an upload whose end met another conditional write.
            raise

    def cancel_upload(self, url: str, upload: _MultipartUpload) -> None:
        self._call("abort_multipart_upload", url, UploadId=upload.upload_id)

    def copy(self, url: str, target: str) -> None:
        source = self._object(url)
        self._call("copy_object", target, CopySource={"Bucket": source["Bucket"], "Key": source["Key"]})

    def delete_if(self, url: str, version: str) -> None:
        try:
            self._call("delete_object", url, IfMatch=version)
        except NoConditionsError:
            self._call("delete_object", url)

    def delete(self, url: str, *more_urls: str) -> None:
        if more_urls:
            with contextlib.suppress(StorageFailedError):  # Older servers refuse the checksum that a batch carries.
                self._delete_batch([url, *more_urls])
                return
        for each in (url, *more_urls):
            with contextlib.suppress(FileNotFoundError):
                self._call("delete_object", each)

    def _delete_batch(self, batch: list[str]) -> None:
        objects = [{"Key": self._object(url)["Key"]} for url in batch]
        reply = self._call("delete_objects", batch[0], Delete={"Objects": objects, "Quiet": True})
        for refusal in reply.get("Errors", ()):
            if refusal.get("Code") != "NoSuchKey":
                raise self._failure(batch[0], 400, refusal)

    def _write_if(self, operation: str, url: str, replacing: str | None, **parameters: Any) -> Any:
        if replacing is None:
            return self._call(operation, url, **parameters)
        condition = {"IfNoneMatch": "*"} if replacing == ABSENT else {"IfMatch": replacing}
        try:
            return self._call(operation, url, **condition, **parameters)
        except FileNotFoundError:
            raise ChangedError from None

    def _object(self, url: str) -> dict[str, Any]:
        bucket, key, version_id = self.filesystem.split_path(url)
        return {"Bucket": bucket, "Key": key, "VersionId": version_id}

    def _call(self, operation: str, url: str, **parameters: Any) -> Any:
        """The reply to one request about `url`, with its body read. A parameter that is None is left out."""
        filesystem = self.filesystem
        payer = "requester" if filesystem.requester_pays else None
        defaults = {"RequestPayer": payer, **filesystem.s3_additional_kwargs, **self._object(url)}
        try:
            return self.run(self._send(filesystem, operation, defaults, parameters))
        except botocore.exceptions.NoCredentialsError:
            raise _NoAwsLoginError("no credentials were found") from None
        except botocore.exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status == 501 and (parameters.get("IfMatch") or parameters.get("IfNoneMatch")):
                raise NoConditionsError from None
            raise self._failure(url, status, error.response.get("Error", {})) from None

    async def _send(self, filesystem: Any, operation: str, defaults: dict[str, Any], parameters: dict[str, Any]) -> Any:
        await filesystem.set_session()
        client = await filesystem.get_s3(defaults["Bucket"])
        self.clients.add(client)
        known = _parameter_names(client, operation)
        merged = {name: value for name, value in defaults.items() if name in known} | parameters
        reply = await getattr(client, operation)(**{name: value for name, value in merged.items() if value is not None})
        if "Body" in reply:
            async with reply["Body"]:
                reply["Body"] = await reply["Body"].read()
        return reply

    def _failure(self, url: str, status: int, error: Mapping[str, str]) -> Exception:
        code = error.get("Code") or str(status)
        message = scrub(error.get("Message") or "", "", self.options)[:300].strip().rstrip(".")
        answer = f"{status} {code}: {message}" if message and code != str(status) else str(status)
        if code == "SlowDown":
            return ThrottledError(f"status {answer}")
        if status in TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
            return transient_failure(status, answer)
        if code == "NoSuchBucket":
            return NoBucketError(self._object(url)["Bucket"])
        if code == "NoSuchUpload":
            return _LostUploadError("S3 gave the upload up. Run again; finished work is kept")
        if status in (404, 412, 416):
            return {404: FileNotFoundError(), 412: ChangedError(), 416: EOFError()}[status]
        if status in (401, 403) and self.filesystem.anon:
            return _NoAwsLoginError(f"access without credentials was refused ({answer})")
        if status == 401 or code in _BAD_LOGIN_CODES:
            return _NoAwsLoginError(f"the credentials were not accepted ({code})")
        if code in ("AccessDenied", "403"):
            return StorageFailedError(
                f"permission was denied ({answer}). Check which account the credentials belong to, and that it has "
                "s3:ListBucket and s3:GetObject to read, and also s3:PutObject and s3:DeleteObject to write. If the "
                'reader pays for this bucket, pass storage_options={"requester_pays": True}'
            )
        if status == 200:
            return TransientError(f"a failure in the reply ({code})")
        return StorageFailedError(f"S3 refused the request ({answer})")


@functools.lru_cache(maxsize=64)
def _parameter_names(client: Any, operation: str) -> frozenset[str]:
    """What the operation takes, since `s3_additional_kwargs` mixes the options of all."""
    model = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[operation])
    return frozenset(model.input_shape.members)
