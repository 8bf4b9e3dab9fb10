"""A cache of the Hugging Face hub, which tests fill with their own models and read offline."""

import json
import shutil

from huggingface_hub import constants


def use_offline_cache(folder, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder))


def publish(model, name, commit, cache, never_fetched=()):
    """Cache a folder as the head of a repository, with a listing of all that repository's files."""
    repository = cache / f"models--{name.replace('/', '--')}"
    snapshot = shutil.copytree(model, repository / "snapshots" / commit)
    names = [*(path.name for path in snapshot.iterdir()), *never_fetched]
    listing = {"format_version": 1, "files": {n: {"size": 1, "blob_id": commit} for n in names}}
    for path, text in ("refs/main", commit), (f"trees/{commit}.json", json.dumps(listing)):
        (repository / path).parent.mkdir(exist_ok=True)
        (repository / path).write_text(text)
    return snapshot


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
