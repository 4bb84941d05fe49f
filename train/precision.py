"""The precisions that commands take, and which of them a device does fastest."""

import torch

from owinca_kernels.private import onednn_has_bf16

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_slow_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Without AMX, torch's attention kernel runs bf16 at fp32's pace, half that of plain products."""
    found = torch.cpu.get_capabilities()
    only_avx512 = bool(found.get("avx512_bf16") and not found.get("amx_bf16"))
    return device.type == "cpu" and dtype == torch.bfloat16 and only_avx512


def has_bf16(device: torch.device) -> bool:
    """In hardware, and in torch's libraries for it. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    found = torch.cpu.get_capabilities()
    in_hardware = any(found.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return device.type == "cpu" and in_hardware and onednn_has_bf16()
