"""Gets a model's files from the Hugging Face hub, or from its cache."""

import json
import os
import re
from pathlib import Path

from streamproc.errors import SetupError

#: The forms that transformers saves weights in, best first. An index lists the files of a sharded model.
WEIGHTS = [name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]


def model_folder(name: str, *wanted: list[str]) -> Path:
    """The folder `name`, or else the hub model's folder in the cache, with config.json and the wanted files.

    Each of `wanted` lists alternatives, of which one is fetched if the model has any. Only what the cache
    lacks is asked for, so a worker restarts quickly and without a network.
    """
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise SetupError(f"there is no model folder {name}")
    if (config := _first(name, None, ["config.json"])) is None:
        raise SetupError(f"model {name} is not in transformers' format: it has no config.json")
    # The folder is named after a commit. Asking for that one keeps the files of two versions apart.
    for path in [_first(name, config.parent.name, alternatives) for alternatives in wanted]:
        if path and path.name.endswith(".index.json"):
            for shard in sorted(set(json.loads(path.read_bytes())["weight_map"].values())):
                _first(name, config.parent.name, [shard])
    return config.parent


def _first(name: str, commit: str | None, files: list[str]) -> Path | None:
    """The first of the files that is in the cache, or else the first that the hub has."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    constants.HF_HUB_DISABLE_TELEMETRY = True  # The program may have imported the library already.
    # The cache gives a path, None for a file that was never asked for, or a mark that the hub lacks it.
    cached = {file: try_to_load_from_cache(name, file, revision=commit) for file in files}
    if paths := [path for path in cached.values() if isinstance(path, str)]:
        return Path(paths[0])
    for file in (file for file in files if cached[file] is None):
        try:
            return Path(hf_hub_download(name, file, revision=commit))
        except errors.RemoteEntryNotFoundError:
            continue
        except errors.GatedRepoError:
            reason = "it is gated; ask for access on its page, and set HF_TOKEN to your token"
        except errors.RepositoryNotFoundError:
            reason = "there is no such model, or it is private and HF_TOKEN must be set"
        except Exception as error:  # The hub's errors have no common base, and change with its HTTP library.
            reason = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(f"model {name} is not a folder, and its {file} cannot be had from the hub: {reason}")
    return None
