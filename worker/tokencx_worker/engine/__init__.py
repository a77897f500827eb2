"""The numeric code: tensors in, tensors out.

It imports only torch, timm, numpy, safetensors and triton, so that it runs on a bare GPU host.
"""
