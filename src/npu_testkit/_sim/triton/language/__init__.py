"""The functions of Triton's language that Huawei added or changed, or that Triton's interpreter gets wrong."""
