"""A folder on disk, in S3 or in Azure, behind one interface."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow.fs


@dataclass(frozen=True)
class Folder:
    url: str
    options: dict[str, str] = field(default_factory=dict)
    """Storage options, in the spelling that lakesnap, deltalake and Polars share."""

    @staticmethod
    def on_disk(path: Path) -> Folder:
        return Folder(str(path))

    def __truediv__(self, name: str) -> Folder:
        return Folder(f"{self.url}/{name}", self.options)

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def path(self) -> str:
        """The name by which `fs` knows it."""
        return self.url.split("://")[-1]

    @property
    def server(self) -> str:
        """The URL of its store's server, with no path."""
        return "/".join(self.options[self._endpoint_option].split("/")[:3])

    @property
    def _endpoint_option(self) -> str:
        return "azure_storage_endpoint" if self.url.startswith("az://") else "aws_endpoint_url"

    def through(self, proxy: str) -> Folder:
        """The same folder, reached at the URL of a proxy before its server."""
        name = self._endpoint_option
        return Folder(self.url, self.options | {name: self.options[name].replace(self.server, proxy)})

    @property
    def variables(self) -> dict[str, str]:
        """The options as environment variables."""
        return {name.upper(): value for name, value in self.options.items()}

    @property
    def fs(self) -> Any:
        if self.is_local:
            return pyarrow.fs.LocalFileSystem()
        if self.url.startswith("az://"):
            authority = self.options["azure_storage_endpoint"].split("/")[2]
            return pyarrow.fs.AzureFileSystem(
                self.options["azure_storage_account_name"],
                account_key=self.options["azure_storage_account_key"],
                blob_storage_authority=authority,
                blob_storage_scheme="http",
                dfs_storage_authority=authority,
                dfs_storage_scheme="http",
            )
        return pyarrow.fs.S3FileSystem(
            access_key=self.options["aws_access_key_id"],
            secret_key=self.options["aws_secret_access_key"],
            region=self.options["aws_region"],
            endpoint_override=self.options["aws_endpoint_url"],
            allow_bucket_creation=True,
        )

    def files(self) -> dict[str, int]:
        """The size of every file below, by relative name."""
        listing = self.fs.get_file_info(pyarrow.fs.FileSelector(self.path, recursive=True, allow_not_found=True))
        return {info.path.removeprefix(f"{self.path}/"): info.size for info in listing if info.is_file}

    def read(self, name: str) -> bytes:
        with self.fs.open_input_stream(f"{self.path}/{name}", compression=None) as stream:
            return bytes(stream.read())

    def write(self, name: str, content: bytes) -> None:
        if self.is_local:
            Path(self.path, name).parent.mkdir(parents=True, exist_ok=True)
        with self.fs.open_output_stream(f"{self.path}/{name}", compression=None) as stream:
            stream.write(content)

    def copy_to(self, target: Folder) -> None:
        if target.is_local:
            Path(target.path).mkdir(parents=True, exist_ok=True)
        pyarrow.fs.copy_files(self.path, target.path, source_filesystem=self.fs, destination_filesystem=target.fs)

    def clear(self) -> None:
        self.fs.delete_dir_contents(self.path, missing_dir_ok=True)
