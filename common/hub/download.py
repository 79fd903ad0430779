"""`hf://owner/name[@revision]` to a folder in the cache of `huggingface_hub`. No code is fetched."""

import re
from pathlib import Path

from common import checkpoints
from common.errors import UserError


def fetch(address: str) -> Path:
    if not (match := re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@(.+))?", address)):
        raise UserError(f"{address}: a model on the Hub is written hf://owner/name, or hf://owner/name@revision.")
    folder = _download(address, match[1], "state.json", match[2]).parent
    for name in checkpoints.tensor_files(checkpoints.read_state(folder)):
        _download(address, match[1], f"{name}.safetensors", folder.name)  # The folder is named for its commit.
    return folder


def _download(address: str, repository: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.LocalEntryNotFoundError:
        problem = "the Hub cannot be reached, and the model is not in the cache. Check the network and HF_HUB_OFFLINE"
    except errors.RevisionNotFoundError:
        problem = f"there is no revision {revision}. Name a branch, a tag or a commit"
    except errors.RepositoryNotFoundError:
        problem = "no such model, or it is private or gated. Check the name, or run: hf auth login"
    except errors.EntryNotFoundError:
        problem = f"it has no {name}. Name a model that `export --set format=hub` wrote"
    except Exception as error:  # The library's HTTP client, and so the types of its errors, depend on its version.
        problem = f"{name} cannot be fetched ({' '.join(str(error).split())[:300]}). Check the name, and try again"
    raise UserError(f"{address}: {problem}.")
