"""Load the canary, a small test extension, and on a GPU have it scale some numbers."""


def probe(values: list[float], factor: float) -> list[float]:
    import torch  # It brings the libraries that the canary links to.

    canary = __import__("rocmbuild_canary")
    if not values:
        return []
    tensor = torch.tensor(values, dtype=torch.float16, device="cuda")
    canary.scale(tensor.data_ptr(), len(values), factor)
    scaled: list[float] = tensor.cpu().tolist()
    return scaled
