"""Whether an NVIDIA card can be used, how torch is set up for it, and whether it still works."""

import re
import warnings

import torch

_NO_CARD = re.compile("no NVIDIA driver|not compiled with CUDA|No CUDA GPUs")


class NoCard(Exception):
    """There is no card for torch to see, which is no fault."""


class UnusableCard(Exception):
    """The message names the cause and the cure, in one line."""


def check_card(index: int) -> None:
    """Raise unless a kernel runs. `is_available` is also true of a card that the build predates."""
    with warnings.catch_warnings(action="ignore"):  # torch's own fill a screen
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:
            if _NO_CARD.search(str(error)):
                raise NoCard("torch sees no CUDA device") from error
            raise UnusableCard(
                f"CUDA {torch.version.cuda} does not start ({_first_sentence(error)}); update the "
                "NVIDIA driver, or install a torch that was built for yours"
            ) from error
        if index >= (count := torch.cuda.device_count()):
            raise NoCard(f"torch sees {count} CUDA devices")
        if (fault := device_fault(torch.device("cuda", index))) is None:
            return
        name, (major, minor) = (
            torch.cuda.get_device_name(index),
            torch.cuda.get_device_capability(index),
        )
    if "no kernel image" in fault:
        fault = (
            f"it is an sm_{major}{minor}, and this torch was built for "
            f"{', '.join(torch.cuda.get_arch_list())}; install a torch that was built for it"
        )
    raise UnusableCard(f"the {name} cannot be used: {fault}")


def device_fault(device: torch.device) -> str | None:
    """None if a small kernel runs. After some CUDA errors none ever will, in this process."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except torch.OutOfMemoryError:
        return None
    except RuntimeError as error:
        return _first_sentence(error)
    return None


def set_up_cuda(*, tf32: bool) -> None:
    """For a process that owns its card. These switches of torch are the whole process's."""
    # cuDNN's attention builds a plan for each new shape, and its search for the best convolution
    # times every candidate. A request would wait for both.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.benchmark = False
    # Convolutions round to TF32, three digits, unless they are told not to.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32


def half_precision(device: torch.device) -> torch.dtype:
    """Before Ampere, bfloat16 is emulated, and only float16 runs on the tensor cores."""
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def _first_sentence(error: BaseException) -> str:
    return re.split(r"\n|\. ", str(error).strip())[0].rstrip(".")
