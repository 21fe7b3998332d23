"""Describes the installed torch. It is run as an entry, in a process that can be thrown away."""


def torch_build(_: object = None) -> dict[str, str | None]:
    import torch

    # torch.cuda.get_arch_list() is empty when the driver is too old, which is just when we need it.
    architectures = getattr(torch._C, "_cuda_getArchFlags", lambda: "")() or ""
    return {"version": str(torch.__version__), "cuda": torch.version.cuda, "architectures": architectures}


def torch_finds_gpu(_: object = None) -> dict[str, int]:
    import torch

    return {"found": int(torch.cuda.is_available())}
