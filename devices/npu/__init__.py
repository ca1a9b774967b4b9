"""Huawei Ascend NPUs: real through torch_npu, or emulated."""
