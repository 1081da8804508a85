"""A model's files in the Hugging Face cache, which other models and programs share."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from huggingface_hub import CachedFileInfo, CacheNotFound, HFCacheInfo, constants, scan_cache_dir

from despina.sources.gguf import tagged


class Downloads:
    def __init__(self, download_dir: Path | None) -> None:
        try:
            self._cache = scan_cache_dir(download_dir or constants.HF_HUB_CACHE)
        except CacheNotFound:
            self._cache = HFCacheInfo(0, frozenset(), frozenset(), [])
        self.folder = self._cache.cache_dir

    def size(self, name: str, others: Iterable[str]) -> int:
        """Of the files that `name` stands for, and that no tag among the `others` does."""
        files = self._own_files(name, others)
        return sum({file.blob_path: file.size_on_disk for file in files}.values())

    def delete(self, name: str, others: Iterable[str]) -> int:
        """Returns the bytes freed. Those that another repository shares stay."""
        hub_id = name.partition(":")[0]
        # A repository and its copy have the same commits, so the library must see only this one.
        repository, files = self._repository(hub_id), self._own_files(name, others)
        if files == self._files(hub_id):
            commits = [each.commit_hash for repo in repository.repos for each in repo.revisions]
            deletion = repository.delete_revisions(*commits)
        else:
            deletion = repository.delete_files(*files)
        deletion.execute()
        return deletion.expected_freed_size

    def damage(self, name: str) -> str | None:
        """Why the library leaves out this model's folder, if it does."""
        folder = f"/models--{name.partition(':')[0].replace('/', '--')}"
        reasons = map(str, self._cache.warnings)
        return next((why for why in reasons if f"{folder}/" in why or f"{folder})" in why), None)

    def _own_files(self, name: str, others: Iterable[str]) -> set[CachedFileInfo]:
        theirs = (self._files(other) for other in others if other != name and ":" in other)
        return self._files(name).difference(*theirs)

    def _files(self, name: str) -> set[CachedFileInfo]:
        hub_id, _, tag = name.partition(":")
        found: set[CachedFileInfo] = set()
        for repo in self._repository(hub_id).repos:
            for revision in repo.revisions:
                root = revision.snapshot_path
                files = {str(file.file_path.relative_to(root)): file for file in revision.files}
                found.update(files[each] for each in (tagged(files, tag) if tag else files))
        return found

    def _repository(self, hub_id: str) -> HFCacheInfo:
        repos = (repo for repo in self._cache.repos if repo.cache_id == f"model/{hub_id}")
        return replace(self._cache, repos=frozenset(repos))
