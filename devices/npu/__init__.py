"""Huawei Ascend NPUs and their fused operations."""
