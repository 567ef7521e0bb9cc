"""Download the pretrained models that the tests load, into the Hugging Face cache.

conftest.py runs this file before the first test, in a process of its own, since the tests' process is offline.
"""

import os
import sys
import time

WEIGHTS = ["config.json", "model.safetensors"]
FILES_BY_REPOSITORY = {
    "distilbert/distilgpt2": [*WEIGHTS, "generation_config.json"],
    "google-t5/t5-small": [*WEIGHTS, "generation_config.json"],
    "timm/resnet18.a1_in1k": WEIGHTS,
}
RETRY_DELAYS = [1, 4, 16]  # seconds
MAX_TIMEOUT = 3600  # seconds. Above 2**31 ms, epoll raises OverflowError whenever a connection has to wait


def download_file(repository, file_name):
    import huggingface_hub

    if isinstance(huggingface_hub.try_to_load_from_cache(repository, file_name), str):
        return
    for delay in RETRY_DELAYS:
        try:
            huggingface_hub.hf_hub_download(repository, file_name)
            return
        except Exception as error:
            print(f"Retrying {repository}/{file_name} in {delay} s, after {error!r}", file=sys.stderr)
            time.sleep(delay)
    huggingface_hub.hf_hub_download(repository, file_name)


def main():
    for name in {
        "HF_HUB_ETAG_TIMEOUT",
        "HF_HUB_DOWNLOAD_TIMEOUT",
    } & os.environ.keys():  # read when the client is imported
        os.environ[name] = str(min(int(os.environ[name]), MAX_TIMEOUT))
    for repository, file_names in FILES_BY_REPOSITORY.items():
        for file_name in file_names:
            download_file(repository, file_name)


if __name__ == "__main__":
    main()
