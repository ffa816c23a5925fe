import torch

from halimede.kernels import torch_threads
from halimede.models.vision.features import FeatureCache


def test_an_encoder_has_the_engines_threads_whatever_another_thread_set_last():
    torch_threads.limit(2)
    cache = FeatureCache(lambda _: torch.tensor(torch.get_num_threads()), torch.device("cpu"))
    try:
        torch.set_num_threads(1)  # as another engine does while it quantizes
        cache.encode(b"image", {}, lambda _: None)
        assert cache.get(b"image") == 2
    finally:
        cache.close()
        torch_threads.limit(None)
