"""The hooks that pytest loads through the entry point."""
