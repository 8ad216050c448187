"""Third-party wheels and sdists, fetched by name and hash and kept in the cache."""

from tests.support.session import open_index
from tms_wheelkit.settings.keys import Settings

# Thirty packages that work together on a DGX Spark.
STACK = (
    "torch torchvision torchaudio torchcodec transformers accelerate datasets diffusers peft bitsandbytes "
    "safetensors tokenizers sentencepiece numpy scipy pandas scikit-learn pillow matplotlib pyarrow einops tqdm "
    "opencv-python-headless pydantic fastapi uvicorn numba soundfile tensorboard psutil"
)


def download(project, sha256):
    """The Path of the project's file with this hash, under its published name. Callers must not change it."""
    with open_index(Settings()) as index:
        matches = [file for file in index.files(project) if file.sha256 == sha256]
        assert matches, f"the index has no file of {project} with sha256 {sha256}"
        return index.download(matches[0])


def torch_memory_saver_sdist():
    return download("torch-memory-saver", "480fe8e35e5b8cb5005d816d21e5382a1dc970c47d405dd36d8c5a21844dc427")
