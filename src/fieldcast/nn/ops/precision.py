"""Queries and control of a device's floating-point formats."""

import torch


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        # Metal accepts the type from macOS 14 on, but the M1 converts it in software.
        return torch.backends.mps.is_macos_or_newer(14, 0) and "M1" not in torch.backends.mps.get_name()
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        is_native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        # Without oneDNN, torch convolves bfloat16 in slow reference loops.
        return is_native and torch.backends.mkldnn.is_available()
    return False


def get_compute_dtype(features: torch.Tensor) -> torch.dtype:
    """Return the dtype in which a convolution would read `features`, which autocast may lower."""
    device = _get_autocast_device_type(features)
    is_lowered = torch.is_autocast_enabled(device) and features.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_lowered else features.dtype


def disable_autocast(features: torch.Tensor) -> torch.autocast:
    return torch.autocast(_get_autocast_device_type(features), enabled=False)


def _get_autocast_device_type(features: torch.Tensor) -> str:
    """Return the device type for autocast, which does not support the meta device used for shape inference."""
    return "cpu" if features.is_meta else features.device.type
