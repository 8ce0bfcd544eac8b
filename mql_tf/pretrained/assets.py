"""Pretrained assets, fetched on first use into one per-user cache.

Every asset is pinned and comes from a registry that clusters commonly mirror: huggingface.co,
conda-forge or Debian.
"""

import asyncio
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import filelock

from mql_tf.errors import MqlError
from mql_tf.runtime.progress import log_status

VGG16 = "timm/vgg16.tv_in1k@b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"
SIGLIP = "google/siglip-base-patch16-224@7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
BLIP = "Salesforce/blip-vqa-base@787b3d35d57e49572baabd22884b3d5a05acf072"
SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
SPACY_MODEL = "en_core_web_lg-3.8.0"

_SPACY_PACKAGE = (
    "noarch/spacy-model-en_core_web_lg-3.8.0-pyhd8ed1ab_0.conda",
    "7f327ddbca8c1a72d9e2540dfdb11c1a6a0d2303b56d0f0f9420a8c8565850c5",
)
_NLTK_DATA_PACKAGE = (
    "linux-64/nltk_data-2022.05.27-ha770c72_0.tar.bz2",
    "d29646b53ef23631c7ce77058ef4523531b31b307e960c5225a4af2c0690ef3e",
)
_LEXICOGRAPHER_FILE_COUNT = 45


def get_cache_directory() -> Path:
    """Returns `$MQL_CACHE`, or `mql-tf` in the user's cache directory."""
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mql-tf"
    return Path(os.environ.get("MQL_CACHE") or default_directory).absolute()


def fetch_vgg16() -> Path:
    """Fetches VGG16's ImageNet weights, as a safetensors file."""
    name = "model.safetensors"
    return _fetch_cached("vgg16", "550 MB", partial(_download_from_hub, VGG16, [name])) / name


def fetch_siglip() -> Path:
    """Fetches a directory with SigLIP's checkpoint and its tokenizer."""
    download = partial(_download_from_hub, SIGLIP, ["model.safetensors", "spiece.model"])
    return _fetch_cached("siglip", "810 MB", download)


def fetch_blip() -> Path:
    """Fetches a directory with BLIP-VQA's checkpoint and its vocabulary."""
    download = partial(_download_from_hub, BLIP, ["model.safetensors", "vocab.txt"])
    return _fetch_cached("blip", "1.5 GB", download)


def fetch_sentence_encoder() -> Path:
    """Fetches a directory with the BERT sentence encoder's checkpoint."""
    download = partial(_download_from_hub, SENTENCE_ENCODER, ["model.safetensors", "vocab.txt"])
    return _fetch_cached("minilm", "90 MB", download)


def fetch_spacy_model() -> Path:
    """Fetches spaCy's English model, whose vectors are GloVe 840B.300d."""

    def fetch_asset(temp_dir: Path) -> Path:
        package = _download_from_conda_forge(*_SPACY_PACKAGE, temp_dir)
        return next(package.glob(f"site-packages/*/{SPACY_MODEL}"))

    return _fetch_cached(SPACY_MODEL, "320 MB", fetch_asset)


def fetch_wordnet() -> Path:
    """Fetches a directory with WordNet 3.0 at `corpora/wordnet`, the path that NLTK requires."""

    def fetch_asset(temp_dir: Path) -> Path:
        try:
            database = _download_debian_wordnet(temp_dir)
        except FileNotFoundError, subprocess.CalledProcessError:
            log_status(
                "apt or wordnet-base is unavailable; using conda-forge (500 MB, several minutes)."
            )
            package = _download_from_conda_forge(*_NLTK_DATA_PACKAGE, temp_dir)
            database = next(package.glob("**/corpora/wordnet"))
        (temp_dir / "nltk/corpora").mkdir(parents=True)
        database.rename(temp_dir / "nltk/corpora/wordnet")
        return temp_dir / "nltk"

    return _fetch_cached("wordnet", "7 MB", fetch_asset)


def fetch_all() -> list[Path]:
    """Fetches all uncached assets for offline use, and returns every asset's path."""
    fetchers = [fetch_vgg16, fetch_siglip, fetch_blip]
    fetchers += [fetch_spacy_model, fetch_sentence_encoder, fetch_wordnet]
    return [fetch_asset() for fetch_asset in fetchers]


def _fetch_cached(name: str, download_size: str, fetch_asset: Callable[[Path], Path]) -> Path:
    """Returns the asset's directory. A missing asset is fetched atomically, under a file lock."""
    cache_root = get_cache_directory()
    if (asset_path := cache_root / name).exists():
        return asset_path
    try:
        cache_root.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache_root / f".{name}.lock"):
            if not asset_path.exists():
                log_status(f"Fetching {name} ({download_size}) into {cache_root}")
                for stale_directory in cache_root.glob(f".{name}-*"):
                    shutil.rmtree(stale_directory)
                with tempfile.TemporaryDirectory(prefix=f".{name}-", dir=cache_root) as temp_dir:
                    fetch_asset(Path(temp_dir)).rename(asset_path)
    except Exception as error:  # Each client has its own exception types.
        raise MqlError(
            f"Could not fetch {name}: {error}\nRun `mql fetch` on a machine with network access, "
            f"then copy its cache to {cache_root} or set MQL_CACHE to the copy."
        ) from error
    return asset_path


def _download_from_hub(model: str, file_names: list[str], temp_dir: Path) -> Path:
    from huggingface_hub import hf_hub_download

    repository, revision = model.split("@")
    for name in file_names:
        hf_hub_download(repository, name, revision=revision, local_dir=temp_dir / "model")
    return temp_dir / "model"


def _download_from_conda_forge(package: str, sha256: str, temp_dir: Path) -> Path:
    import rattler
    from rattler.package_streaming import download_and_extract

    channel = rattler.Channel(os.environ.get("MQL_CONDA_FORGE", "conda-forge"))
    url = f"{channel.base_url.rstrip('/')}/{package}"
    digest, _ = asyncio.run(download_and_extract(rattler.Client(), url, temp_dir / "package"))
    if digest.hex() != sha256:
        raise MqlError(f"{url} has SHA-256 checksum {digest.hex()}; expected {sha256}")
    return temp_dir / "package"


def _download_debian_wordnet(temp_dir: Path) -> Path:
    """Unpacks Debian's package without installing it. Private package lists avoid needing root."""
    (temp_dir / "lists/partial").mkdir(parents=True)
    apt_command = ["apt-get", "-o", f"Dir::State::Lists={temp_dir}/lists"]
    apt_command += ["-o", f"Dir::Cache={temp_dir}"]
    # `check=False`: `update` fails if any apt source is unreachable, even an unneeded source.
    subprocess.run([*apt_command, "update"], capture_output=True, check=False)
    download_command = [*apt_command, "download", "wordnet-base"]
    subprocess.run(download_command, cwd=temp_dir, capture_output=True, check=True)
    subprocess.run(["dpkg-deb", "--extract", next(temp_dir.glob("*.deb")), temp_dir], check=True)
    database = temp_dir / "usr/share/wordnet"
    # NLTK requires this table of category names, which Debian omits and WUPS never reads.
    rows = (f"{index:02}\tcategory{index}\t0\n" for index in range(_LEXICOGRAPHER_FILE_COUNT))
    (database / "lexnames").write_text("".join(rows))
    return database
