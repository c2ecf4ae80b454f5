"""An ordinary row-major weight, and the kernel that reads it in place."""
