"""`owinca doctor`: versions, each op's backend, and a check against the reference on this machine."""

import importlib.metadata
import platform
import warnings

import torch

from owinca_kernels import cases, native
from owinca_kernels.backend import Choice, select_backend
from owinca_kernels.dispatch import OPS, Op, record_backends
from owinca_kernels.precision import TOLERANCES

SAMPLE_CASES = {
    "window_cross_attention": cases.SMALL[:1],
    "window_block": cases.NETWORK_OPS[:1],
    "channel_attention": cases.SMALL[1:3],
    "fft_attention": cases.SMALL[3:5],
    "spectral_gate": cases.SMALL[5:],
    "grouped_conv": cases.LAYERS[:4],
    "channel_layer_norm": cases.LAYERS[4:5],
    "batch_norm": cases.LAYERS[5:],
    "reverse_attention": [cases.REVERSE],
    "upsample_add": cases.NETWORK_OPS[1:2],
    "structure_loss": cases.NETWORK_OPS[2:],
}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "system": platform.platform(), "torch": torch.__version__}
    for package in ("owinca-kernels", "triton", "timm"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    found["GPU runtime"] = torch.version.hip or torch.version.cuda or "none"
    found["C++ kernels"] = native.UNAVAILABLE or ", ".join(native.instruction_sets())
    return found


def describe(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    card = torch.cuda.get_device_properties(device)
    return f"{device}: {card.name}, capability {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB"


def _devices() -> list[torch.device]:
    """The CPU, and one GPU of each model."""
    cards = {torch.cuda.get_device_name(index): index for index in reversed(range(torch.cuda.device_count()))}
    apple = [torch.device("mps")] if torch.backends.mps.is_available() else []
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in sorted(cards.values())), *apple]


def _run_case(
    op: Op, case: cases.Case, device: torch.device, dtype: torch.dtype
) -> tuple[set[Choice], dict[str, float]]:
    """The backends that ran `op`, and each result's error. The reference is not compared with itself."""
    module, inputs = case.make(device, dtype)
    expected, grad = cases.reference(module, inputs)
    with record_backends() as recorded:
        actual = cases.differentiate(module, inputs, grad.to)
    if op.name not in recorded:  # the module called its own layers
        return {
            Choice("torch", select_backend(inputs[0]).reason or "the kernel does not support this device")
        }, {}
    selections = recorded[op.name]
    is_reference = all(op.backends[backend] is op.backends.get("reference") for backend, _ in selections)
    return selections, {} if is_reference else cases.errors(actual, expected)


def _check_op(op: Op, device: torch.device) -> tuple[str, str, str]:
    """The backends that ran, the status, and the details, over all of the op's cases and dtypes."""
    old_card = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    half = torch.float16 if old_card or device.type == "mps" else torch.bfloat16
    # TF32 has float16's precision.
    uses_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    selections: set[Choice] = set()
    details, failed = [], False
    for dtype in (torch.float32, half):
        errors: list[tuple[float, str]] = []
        for case in SAMPLE_CASES[op.name]:
            if dtype == torch.float32 or not case.is_complex:
                case_selections, case_errors = _run_case(op, case, device, dtype)
                selections |= case_selections
                errors += [(error, name) for name, error in case_errors.items()]
        if errors:
            error, name = max(errors)
            is_wrong = error > TOLERANCES[torch.float16 if uses_tf32 and dtype == torch.float32 else dtype]
            details.append(
                f"{str(dtype).removeprefix('torch.')} error {error:.0e}{f' in the {name}' * is_wrong}"
            )
            failed |= is_wrong
    status = "FAILED" if failed else "ok" if details else "not checked"
    details += sorted({reason for _, reason in selections if reason})
    return "+".join(sorted({backend for backend, _ in selections})), status, ", ".join(details)


def doctor() -> int:
    """Prints the report, and returns the exit code: 1 if a check failed."""
    for name, version in versions().items():
        print(f"{name:15} {version}")
    failures = 0
    for device in _devices():
        print(f"\n{describe(device)}")
        for name in SAMPLE_CASES:
            try:
                with warnings.catch_warnings(action="ignore"):  # each line gives the reason itself
                    backend, status, details = _check_op(OPS[name], device)
            except Exception as error:  # a broken driver or compiler is what users come here to find
                backend, status, details = "-", "FAILED", f"{type(error).__name__}: {error}"
            failures += status == "FAILED"
            print(f"  {name:24}{backend:10}{status:13}{details}", flush=True)
    print(
        f"\n{failures} ops failed."
        if failures
        else "\nEvery checked op matches the reference, forward and backward."
    )
    return int(failures > 0)
